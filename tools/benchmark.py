"""The same as `densevit benchmark`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["benchmark", *sys.argv[1:]])
