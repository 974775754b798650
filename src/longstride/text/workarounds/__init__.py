"""Every workaround for llguidance, under the upstream fault that it covers, as of version 1.9.

json_schema  It refuses keywords that rule nothing out, reads numbers as doubles, lets a repeated key
             count towards minProperties, and lets an escape get a key past its schema.
endless      It accepts recursion with no way out, and such an answer could never end.
lark         Its Lark takes no bare DEL and no anchors, and its `~` can run the lexer out of fuel.
gbnf         Its converter misreads some escapes, the dot and rule names.
trial        It overflows its stack or runs for minutes on some grammars, and its errors quote the source.
vocabulary   It trusts a tokenizer to spell forced text exactly, and to flag every marker as special.
"""
