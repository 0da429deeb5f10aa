import sys

from sparkgap.cli import main

sys.exit(main())
