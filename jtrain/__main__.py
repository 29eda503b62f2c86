import sys

from jtrain.demo.cli import main

sys.exit(main())
