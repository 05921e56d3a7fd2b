import sys

from tritonexec.cli import main

sys.exit(main())
