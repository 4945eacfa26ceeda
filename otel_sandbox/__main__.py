import sys

from otel_sandbox._cli import main

sys.exit(main())
