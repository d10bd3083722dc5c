"""The same as `densevit train`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
