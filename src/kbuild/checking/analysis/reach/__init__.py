"""Decides whether the compiler emits a piece of code. The answer is yes, no, or unknown with a reason.

This is a small C++ front end. It works on the preprocessed text of one translation unit ("the unit"), and parses
only the parts that it is asked about. From the bottom up:

- `sections`, `outline`, `declarators`, `definitions`: the declarations at namespace and class scope
- `statements`, `variables`, `expressions`: the inside of a function
- `program`, `namespaces`, `scope`, `typeset`, `calls`: name lookup, types and overload resolution
- `values`, `evaluate`, `expression_types`, `assignments`: the values and types of expressions
- `flow`, `results`: the conditions under which a statement runs, and whether its result is used
- `mentions`, `relevance`, `walk`: the call graph, from the kernels to the code in question
- `grounds`: reuse of one unit's answers in another
"""
