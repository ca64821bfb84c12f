import sys

from mlx_hyds.cli import main

sys.exit(main())
