"""The same as `densevit test`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
