import sys

from ddp_suite.cli import main

sys.exit(main())
