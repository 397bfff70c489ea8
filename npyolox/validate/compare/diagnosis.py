"""From a port's detections to how it departs, pooling the evidence of a few photos.

First the input and the decoding are fitted, by the residuals to the nearest anchors. What is left
is the noise. With that known, which anchors were kept is a question of counting errors.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.presets import Preset
from npyolox.validate.compare import residuals
from npyolox.validate.compare.flips import LOOSE, TIGHT, Slack, judge, pair
from npyolox.validate.compare.photo import ComparedPhoto
from npyolox.validate.compare.residuals import MOST_AGREEING, MOST_NOISE, Noise
from npyolox.validate.compare.search import adding, descend, in_order, price, prune, removes_most
from npyolox.validate.compare.setups import Guess, Setup, Suspect
from npyolox.validate.compare.suspects import (
    decoding_suspects,
    departures,
    input_suspects,
    numbering_suspects,
    rule_suspects,
)

_MIMICS = ("iou-threshold", "max-detections", "wrong-classes")
_MENDERS, _CLOSEST = 4, 3  # suspects that mend the worst photo; presets to weigh in full
_FITTED, _SCREENED, _FINALISTS = 8, 3, 5  # photos to fit on; all guesses see a few, the best all


@dataclass(frozen=True)
class Diagnosis:
    """The best account of a port.

    Attributes:
        preset: The name of the preset that it comes closest to.
        setup: That preset, and every departure that the evidence bears out.
        alternatives: Other suspects that would do as well as one of those.
        noise: What is left.
    """

    preset: str
    setup: Setup
    alternatives: dict[Suspect, Suspect]
    noise: Noise


class Evidence:
    """Some photos with a port's detections, to hold setups against.

    Args:
        base: The recipe, and the departures that earlier stages have shown.
        presets: Those that the port may follow, the likeliest first.
        workers: Runs inferences side by side.
    """

    def __init__(
        self,
        photos: Sequence[ComparedPhoto],
        base: Setup,
        presets: Mapping[str, Preset],
        workers: Executor,
    ) -> None:
        self._photos, self._known, self._presets = photos, base.guess, presets
        self._workers = workers
        self._bases = {name: replace(base, base_preset=own) for name, own in presets.items()}
        results = [photo.found for photo in photos if photo.found is not None]
        self._rounding = residuals.rounding_of(results)
        scores = np.concatenate([found.confidence for found in results])
        self._lowest = float(scores[np.isfinite(scores)].min(initial=1))
        self._most = max(map(len, results))
        self._info = photos[0].pipeline.info
        self._costs = functools.cache(self._photo_costs)
        self._errors = functools.cache(self._photo_errors)
        self.noise = functools.cache(self._noise)
        self._inputs: list[Suspect] = []
        if any(photo.input is None and photo.outputs is None for photo in photos):
            self._inputs = input_suspects(base.recipe, any(photo.rotated() for photo in photos))

    def diagnose(self) -> Diagnosis:
        """Search for the port's departures."""
        # Merged boxes are further ones to lie near, which would always fit a little better. So
        # merging must show its worth like any suspect.
        first = next(iter(self._bases.values()))
        start = replace(first, base_preset=replace(first.base_preset, merge="hard"))
        list(self._workers.map(lambda photo: self._costs(photo, start), self._photos))
        fitted = self._fit_anchors(start)
        noise = self.noise(fitted)

        # What was found is put to each preset. Rules are searched from the one that is nearest.
        early = frozenset(own for own in fitted.guess if own.id != "merge-mode")
        plain = [base.guessing(early) for base in self._bases.values()]
        setups = [
            self._restated(replace(own.preset, merge=fitted.preset.merge), own) for own in plain
        ]
        if self._is_quiet(noise) or len(plain) == 1:
            setups += plain
        nearest = min(setups, key=lambda own: self._rule_cost(own, noise))
        ruled = self._fit_rules(nearest, noise)

        restated = {
            name: self._restated(ruled.preset, base.guessing(ruled.guess))
            for name, base in self._bases.items()
        }
        closest = sorted(restated, key=lambda name: _strangeness(restated[name]))[:_CLOSEST]
        accounts = {
            name: self._pruned(restated[name], noise) for name in restated if name in closest
        }
        name = min(
            accounts,
            key=lambda n: (self.errors(accounts[n], noise, LOOSE), _strangeness(accounts[n])),
        )
        setup = accounts[name]
        return Diagnosis(name, setup, self._alternatives(setup, noise), self.noise(setup))

    def errors(self, setup: Setup, noise: Noise, times: float) -> int:
        """Count the boxes that neither pair up nor flipped."""
        return sum(self._errors(photo, setup, noise, times) for photo in self._photos)

    def untested(self, setup: Setup, noise: Noise) -> list[str]:
        """Return the causes that would not have shown on these photos."""
        usual: dict[str, Suspect] = {}
        for suspect in self._suspects(setup):
            usual.setdefault(suspect.id, suspect)
        del usual["wrong-classes"]
        for name in "conf-threshold", "iou-threshold", "max-detections":  # there is always slack
            usual.pop(name, None)
        return [
            suspect.id
            for suspect in in_order(usual.values())
            if all(
                self._errors(photo, setup.guessing(adding(setup.guess, suspect)), noise, LOOSE) == 0
                for photo in self._photos
            )
        ]

    def _fit_anchors(self, start: Setup) -> Setup:
        """Fit the input and the decoding."""
        costs = {photo: self._costs(photo, start) for photo in self._photos}
        boxed = [photo for photo in self._photos if len(costs[photo])]
        if not boxed or max(float(np.median(costs[photo])) for photo in boxed) < 0.5:
            return start
        # The fullest photos say most. The worst may show what only some have, such as EXIF.
        fullest = sorted(boxed, key=lambda photo: -costs[photo].sum())
        worst = sorted(boxed, key=lambda photo: -float(np.median(costs[photo])))
        turns = (photo for two in zip(fullest, worst, strict=True) for photo in two)
        photos = list(dict.fromkeys(turns))[:_FITTED]
        count = sum(len(costs[photo]) for photo in photos)
        decoding = decoding_suspects(self._info, start.base_preset)

        def score(guesses: list[Guess]) -> dict[Guess, float]:
            def cost(guess: Guess, some: Sequence[ComparedPhoto]) -> float:
                return self._cost(start.guessing(guess), some) + 2 * price(guess)

            def costs(guesses: list[Guess], some: Sequence[ComparedPhoto]) -> dict[Guess, float]:
                # Those that share an input go together, to share its inference.
                groups: dict[Setup, list[Guess]] = {}
                for guess in guesses:
                    groups.setdefault(start.guessing(guess).for_input, []).append(guess)
                jobs = [(group, photo) for group in groups.values() for photo in some]
                list(self._workers.map(lambda job: [cost(g, [job[1]]) for g in job[0]], jobs))
                return {guess: cost(guess, some) for guess in guesses}

            rough = costs(guesses, photos[:_SCREENED])
            return costs(sorted(rough, key=rough.__getitem__)[:_FINALISTS], photos)

        def quiet(guess: Guess) -> bool:
            return self._is_quiet(self._noise(start.guessing(guess), photos))

        def clear(guess: Guess) -> Guess:
            """Take the steps that need no inference and gain much."""
            return descend(guess, decoding, score, lambda _: True, count)

        def total(guess: Guess) -> float:
            return self._cost(start.guessing(guess), photos) + 2 * price(guess)

        guess = early = clear(start.guess)
        if self._cost(start.guessing(guess), photos) > 0.3 * count:
            everything = [*self._inputs, *decoding]
            guess = descend(early, everything, score, quiet, 0.1 * count)
            if early != start.guess and not quiet(guess):  # those steps may have led astray
                guess = min(
                    guess, descend(start.guess, everything, score, quiet, 0.1 * count), key=total
                )
        return start.guessing(
            prune(guess, functools.partial(self._fits_better, start), self._known)
        )

    def _fits_better(self, base: Setup, guess: Guess, suspect: Suspect) -> bool:
        setups = base.guessing(guess - {suspect}), base.guessing(guess)
        changes = list(
            self._workers.map(
                lambda photo: self._costs(photo, setups[0]) - self._costs(photo, setups[1]),
                self._photos,
            )
        )
        # Where much is left unexplained, chance gains more.
        return removes_most(changes, 1 if self.noise(setups[1]).relative_score < MOST_NOISE else 2)

    def _fit_rules(self, start: Setup, noise: Noise) -> Setup:
        """Fit the filter, NMS, caps and clipping."""
        if not self.errors(start, noise, TIGHT):
            return start
        suspects = self._rule_suspects(start)
        if not self._is_quiet(noise):  # a merged box would excuse more, whether or not it is one
            suspects = [suspect for suspect in suspects if suspect.id != "merge-mode"]
        if not self._most:  # no box to fit an input by, so it must explain that there is none
            suspects = [*self._inputs, *suspects]
        slack = Slack(noise, TIGHT)

        def score(guesses: list[Guess]) -> dict[Guess, float]:
            """Count unpaired boxes first: flips add about as many to every guess."""
            photos = sorted(self._photos, key=lambda photo: -len(photo.found or ()))
            setups = {guess: start.guessing(guess) for guess in guesses}
            rough = dict.fromkeys(guesses, 0.0)
            for some, survivors in (
                (photos[:_FITTED], 4 * _FINALISTS),
                (photos[_FITTED:], 2 * _FINALISTS),
            ):
                for guess in rough:
                    rough[guess] += sum(pair(p, setups[guess], slack).errors for p in some)
                best = sorted(rough, key=lambda guess: rough[guess] + price(guess) / 2)
                rough = {guess: rough[guess] for guess in best[:survivors]}
            return {guess: self._rule_cost(setups[guess], noise) for guess in rough}

        # A cap, or another NMS threshold, mimics most faults in part and leads the search astray.
        others = [suspect for suspect in suspects if suspect.id not in _MIMICS]
        guess = descend(start.guess, others, score, lambda _: True, 1e-4)
        guess = descend(guess, suspects, score, lambda _: True, 1e-4)

        best = start.guessing(guess)
        if self.errors(best, noise, LOOSE) and self._is_quiet(noise):  # or those mimics are right
            direct = start.guessing(descend(start.guess, suspects, score, lambda _: True, 1e-4))
            best = min(best, direct, key=lambda own: self._rule_cost(own, noise))

        # What mends the worst photo may spoil others until a second rule changes with it.
        guess = best.guess
        worst = max(self._photos, key=lambda photo: self._errors(photo, best, noise, LOOSE))
        left = self._errors(worst, best, noise, LOOSE)
        trials = {own: start.guessing(adding(guess, own)) for own in suspects if left}
        counts = {own: self._errors(worst, setup, noise, LOOSE) for own, setup in trials.items()}
        menders: dict[str, Suspect] = {}
        for suspect in sorted(counts, key=counts.__getitem__):
            if counts[suspect] < left and len(menders) < _MENDERS:
                menders.setdefault(suspect.id, suspect)
        for suspect in menders.values() if self._is_quiet(noise) else ():
            rest = [own for own in suspects if not own.excludes(suspect)]
            mended = descend(trials[suspect].guess, rest, score, lambda _: True, 1e-4)
            best = min(best, start.guessing(mended), key=lambda own: self._rule_cost(own, noise))
            if not self.errors(best, noise, LOOSE):
                break
        return best

    def _rule_cost(self, setup: Setup, noise: Noise) -> float:
        tight = self.errors(setup, noise, TIGHT)
        return tight + (self.errors(setup, noise, LOOSE) if tight else 0) + price(setup.guess) / 2

    def _pruned(self, setup: Setup, noise: Noise) -> Setup:
        """Keep the departures that the evidence bears out."""

        def matters(guess: Guess, suspect: Suspect) -> bool:
            if suspect.id == "merge-mode" and not self._is_quiet(noise):
                return True  # the anchors have settled it
            own, without = setup.guessing(guess), setup.guessing(guess - {suspect})
            left, sure_left = (self.errors(own, noise, times) for times in (TIGHT, LOOSE))
            gain = self.errors(without, noise, TIGHT) - left
            sure_gain = self.errors(without, noise, LOOSE) - sure_left
            # Boxes that pair with none of ours say nothing of the rules: keeping fewer gains.
            if noise.is_numeric or not sure_left:
                # It must account for more than is left, or it may only mimic an unknown cause.
                if sure_gain > 2 * sure_left or (gain >= 3 and gain > 2 * left and sure_gain >= 0):
                    return True
                if suspect.id not in _MIMICS and self._mends(without, own, noise):
                    return True
            moves_anchors = suspect.changes_input or suspect.edits or suspect.id == "merge-mode"
            return bool(moves_anchors) and self._fits_better(setup, guess, suspect)

        return setup.guessing(prune(setup.guess, matters, self._known))

    def _mends(self, without: Setup, within: Setup, noise: Noise) -> bool:
        """Whether a suspect puts much right, though something else stays wrong."""
        before, after = np.array(
            [
                [self._errors(photo, own, noise, LOOSE) for photo in self._photos]
                for own in (without, within)
            ]
        )
        gain, mended = before.sum() - after.sum(), ((before > 0) & (after == 0)).sum()
        return bool(
            (gain >= 4 and gain > after.sum() / 2) or (mended >= 4 and (after <= before).all())
        )

    def _alternatives(self, setup: Setup, noise: Noise) -> dict[Suspect, Suspect]:
        """Return other causes that fit as well, each with the one that it could replace."""
        found: dict[str, tuple[Suspect, Suspect]] = {}
        errors, cost = self.errors(setup, noise, TIGHT), self._cost(setup, self._photos)
        named = {suspect.id for suspect in setup.guess}
        new, photos = (
            setup.guess - self._known,
            sorted(self._photos, key=lambda p: -len(p.found or ())),
        )
        # Where more than two were told apart, the photos are telling enough.
        for suspect in in_order(new) if not errors and len(new) <= 2 else ():
            for other in self._suspects(setup):
                if other.id in named or other.id in found or other.id == "wrong-classes":
                    continue
                if other.changes_input and not suspect.changes_input and self._most:
                    continue
                rival = setup.guessing(adding(setup.guess - {suspect}, other))
                fits = not any(self._errors(photo, rival, noise, TIGHT) for photo in photos)
                if fits and self._cost(rival, self._photos) < cost + 3:
                    found[other.id] = other, suspect
        return dict(found.values())

    def _restated(self, rules: Preset, setup: Setup) -> Setup:
        """Return the setup with these rules, put as departures from its own preset."""
        kept = frozenset(own for own in setup.guess if own.edits or own.cap or not own.preset)
        plain = setup.guessing(kept)
        return setup.guessing(kept | set(departures(rules, plain.preset)))

    def _suspects(self, setup: Setup) -> list[Suspect]:
        decoding = decoding_suspects(self._info, setup.base_preset)
        return [*self._inputs, *decoding, *self._rule_suspects(setup)]

    def _rule_suspects(self, setup: Setup) -> list[Suspect]:
        rules = rule_suspects(setup.base_preset, self._lowest, self._most)
        return [*numbering_suspects(self._info), *rules]

    def _is_quiet(self, noise: Noise) -> bool:
        return max(noise.relative_score, noise.relative_box) < MOST_AGREEING / 2

    def _noise(self, setup: Setup, photos: Sequence[ComparedPhoto] | None = None) -> Noise:
        return residuals.measure_noise(photos or self._photos, setup, self._rounding)

    def _cost(self, setup: Setup, photos: Sequence[ComparedPhoto]) -> float:
        return sum(float(self._costs(photo, setup).sum()) for photo in photos)

    def _photo_costs(self, photo: ComparedPhoto, setup: Setup) -> Array:
        return residuals.costs(photo, setup, self._rounding)

    def _photo_errors(self, photo: ComparedPhoto, setup: Setup, noise: Noise, times: float) -> int:
        return judge(photo, setup, Slack(noise, times)).errors


def _strangeness(setup: Setup) -> float:
    """Count departures. Other thresholds count for little, since everyone sets their own."""
    return sum(0.3 if own.id in ("conf-threshold", "iou-threshold") else 1 for own in setup.guess)
