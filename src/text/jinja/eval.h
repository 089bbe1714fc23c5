/* Runs a syntax tree. */
#pragma once

#include "text/jinja/parser.h"

/* The template's output, in the sandbox. The tree is only read. */
string eval_template(sandbox *box, const node *statements, const dict *globals);
