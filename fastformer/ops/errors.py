"""What a wrong call raises. Each is also what torch raises there, so either handler catches it."""


class BadValue(ValueError, RuntimeError):
    pass


class BadType(TypeError, RuntimeError):
    pass


class MissingAxis(BadValue, IndexError):
    pass


# torch's attention modules assert most of their checks.
class BadModuleValue(BadValue, AssertionError):
    pass


class BadModuleType(BadType, AssertionError):
    pass
