"""The same as `densevit analyze`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["analyze", *sys.argv[1:]])
