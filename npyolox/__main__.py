"""``python -m npyolox`` is the ``npyolox`` command."""

from npyolox.cli.main import main

raise SystemExit(main())
