"""The same as `densevit doctor`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["doctor", *sys.argv[1:]])
