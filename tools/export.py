"""The same as `densevit export`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
