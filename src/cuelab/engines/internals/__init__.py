"""Every use of a library's private interfaces, in one module for each library.

A private interface is a name with an underscore, or anything else that the library does not
document. Any release may change one, so these are the modules to read after an upgrade. When one
has changed, they raise `BrokenInterface`, which names the library, its version and the interface.
"""
