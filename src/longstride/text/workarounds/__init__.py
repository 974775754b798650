"""Every workaround for llguidance, under the upstream fault that it covers, as of version 1.9.

json_schema  It reads numbers as doubles and refuses unknown formats. It also fixes the order of keys, lets a
             repeated key count towards minProperties, and lets an escape get a key past its schema, so
             text/grammars writes objects and arrays itself.
regexes      Its terminals take no anchors, and only a whole string can be quoted as JSON.
endless      It accepts recursion with no way out, and such an answer could never end.
lark         Its Lark takes no bare DEL, can lose a rule's parameter, and can run out of fuel on `~`.
gbnf         Its converter misreads some escapes, the dot and rule names.
trial        It overflows its stack or runs for minutes on some grammars, and its errors quote the source.
vocabulary   It trusts a tokenizer to spell forced text exactly, and to flag every marker as special.
"""
