"""The ``npyolox`` command line, which only parses arguments, calls the library and prints.

Each command is a module that is listed in `main.COMMANDS` and has two functions: ``configure`` adds
the command's arguments to a parser, and ``run`` executes the command and returns its exit status.
The module's docstring is the description that ``npyolox COMMAND --help`` prints.

The commands import most of the library inside their functions. Printing the help or a usage error
therefore does not have to wait for onnxruntime, Pillow or matplotlib to load.
"""
