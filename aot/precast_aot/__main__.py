import sys

from precast_aot.cli import main

sys.exit(main())
