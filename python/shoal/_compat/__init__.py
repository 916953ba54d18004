"""Every use of another library's private names, by subject. tests/compat checks each of them.

Each module imports only the library that it is about, and this one imports none.
"""
