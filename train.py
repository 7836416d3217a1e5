"""Train a model. See `python train.py --help`."""

from hrope.cli.train import main

if __name__ == "__main__":
    main()
