import sys

from trtcore._cli.main import main

sys.exit(main())
