"""The same as `densevit speed`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["speed", *sys.argv[1:]])
