"""Make ``python -m npyolox`` run the ``npyolox`` command."""

from npyolox.cli.main import main

raise SystemExit(main())
