import gc


def main() -> None:
    # Most of a command's time goes on imports, which make many objects and no garbage.
    gc.set_threshold(200_000)
    from offsets import cli

    cli.main()


if __name__ == "__main__":
    main()
