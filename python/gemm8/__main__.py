import sys

from gemm8._cli import main

sys.exit(main())
