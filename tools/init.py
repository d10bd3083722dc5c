"""The same as `densevit init`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["init", *sys.argv[1:]])
