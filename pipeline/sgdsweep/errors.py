"""The two ways in which a command can fail."""


class InputError(ValueError):
    """The spec, an input file or the store cannot be used. Nothing was written.

    Example:
        >>> import sgdsweep
        >>> try:
        ...     sgdsweep.Sweep.from_toml("absent.toml")
        ... except sgdsweep.InputError as error:
        ...     print(error)
        absent.toml: No such file...
    """


class RunError(RuntimeError):
    """Some work could not be done. What finished is in the store, and a new run retries the rest.

    Example:
        >>> import sgdsweep
        >>> issubclass(sgdsweep.RunError, RuntimeError)
        True
    """
