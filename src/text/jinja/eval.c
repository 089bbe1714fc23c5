/* Runs a syntax tree: variables and loops first, then expressions, then statements. */
#include "text/jinja/eval.h"

#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

typedef struct binding {
    string name;
    value value; /* absent until it is set */
    struct binding *next;
} binding;

/* The variables of the template, of one turn of a loop, of a macro call or of a captured block. Setting a
 * variable never reaches a parent. */
typedef struct scope {
    sandbox *box;
    const dict *globals;
    const struct scope *parent;
    binding *bindings;
} scope;

/* A loop's condition may read what its body sets, so items are tested no sooner than they are needed. */
typedef struct loop {
    const node *syntax;
    sequence source;
    size_t index;
    scope *test_scope; /* this and the rest serve only a loop with a condition */
    size_t tested;
    list passed;
} loop;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(scope *s, const node *n);
static flow execute(scope *s, const node *statements, builder *out);

static scope *scope_new(const scope *parent) {
    scope *s = sandbox_alloc(parent->box, 1, sizeof *s);
    *s = (scope){parent->box, parent->globals, parent, NULL};
    return s;
}

static binding *scope_find(const scope *s, string name) {
    binding *b = s->bindings;
    size_t passed = 0;
    for (; b && !string_equal(b->name, name); b = b->next) passed++;
    sandbox_scan(s->box, passed);
    return b;
}

static void scope_set(scope *s, string name, value v) {
    binding *b = scope_find(s, name);
    if (!b) {
        b = sandbox_alloc(s->box, 1, sizeof *b);
        *b = (binding){.name = name, .next = s->bindings};
        s->bindings = b;
    }
    b->value = v;
}

static value scope_get(const scope *s, string name) {
    for (const scope *outer = s; outer; outer = outer->parent) {
        const binding *b = scope_find(outer, name);
        if (b && b->value.kind != VALUE_ABSENT) return b->value;
    }
    const value *global = dict_find(s->box, s->globals, value_string(name));
    return global ? *global : value_undefined(name);
}

/* Keeps the bindings' memory, so that a turn of a loop allocates nothing. */
static void scope_clear(scope *s) {
    size_t count = 0;
    for (binding *b = s->bindings; b; b = b->next, count++) b->value.kind = VALUE_ABSENT;
    sandbox_scan(s->box, count);
}

static size_t count_nodes(const node *n) {
    size_t count = 0;
    for (; n; n = n->next) count++;
    return count;
}

static void assign(scope *s, const node *target, value v) {
    sandbox_charge(s->box, 1);
    if (target->kind == NODE_VARIABLE) {
        scope_set(s, target->named.name, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        value owner = evaluate(s, target->named.operand);
        if (owner.kind != VALUE_NAMESPACE) value_reject(s->box, owner, "a namespace");
        dict_set(s->box, owner.dict, value_string(target->named.name), v);
    } else {
        sequence items = value_items(s->box, v);
        size_t wanted = count_nodes(target->children), i = 0;
        if (items.count != wanted)
            sandbox_fail(s->box, "expected %zu values to unpack, not %zu", wanted, items.count);
        sandbox_enter(s->box);
        for (const node *part = target->children; part; part = part->next)
            assign(s, part, sequence_at(items, i++));
        sandbox_leave(s->box);
    }
}

/* The loop's items so far: at least `wanted` of them, if there are that many. */
static sequence loop_items(loop *l, size_t wanted) {
    if (!l->test_scope) return l->source;
    while (l->passed.count < wanted && l->tested < l->source.count) {
        value item = sequence_at(l->source, l->tested++);
        assign(l->test_scope, l->syntax->loop.target, item);
        if (value_truth(evaluate(l->test_scope, l->syntax->loop.condition))) list_push(&l->passed, item);
    }
    return list_sequence(&l->passed);
}

static value loop_attribute(loop *l, string name) {
    size_t i = l->index;
    if (string_is(name, "index0")) return value_integer((int64_t)i);
    if (string_is(name, "index")) return value_integer((int64_t)i + 1);
    if (string_is(name, "first")) return value_boolean(i == 0);
    if (string_is(name, "last")) return value_boolean(loop_items(l, i + 2).count < i + 2);
    if (string_is(name, "previtem") && i > 0) return sequence_at(loop_items(l, i), i - 1);
    if (string_is(name, "nextitem") && loop_items(l, i + 2).count >= i + 2)
        return sequence_at(loop_items(l, i + 2), i + 1);
    if (string_is(name, "length")) return value_integer((int64_t)loop_items(l, SIZE_MAX).count);
    if (string_is(name, "revindex")) return value_integer((int64_t)(loop_items(l, SIZE_MAX).count - i));
    if (string_is(name, "revindex0")) return value_integer((int64_t)(loop_items(l, SIZE_MAX).count - i) - 1);
    if (string_is(name, "depth") || string_is(name, "depth0")) return value_integer(string_is(name, "depth"));
    return value_undefined(name);
}

/* `v.name` prefers a method to an item of that name, and `v[key]` the item. */
static value look_up(sandbox *box, value v, value key, bool method_first) {
    if (key.kind != VALUE_STRING) return operator_item(box, v, key);
    if (v.kind == VALUE_LOOP) return loop_attribute(v.loop, key.string);
    value item = operator_item(box, v, key);
    const builtin *method = method_first || item.kind == VALUE_UNDEFINED ? method_find(v, key.string) : NULL;
    if (!method) return item;
    return (value){.kind = VALUE_BUILTIN, .builtin = {method, sandbox_grow(box, &v, 1, 1, sizeof v)}};
}

static arguments evaluate_arguments(scope *s, const node *first) {
    list positional = {.box = s->box};
    dict *keywords = NULL;
    for (const node *n = first; n; n = n->next) {
        if (n->kind != NODE_KEYWORD) {
            list_push(&positional, evaluate(s, n));
            continue;
        }
        if (!keywords) keywords = dict_new(s->box);
        dict_set(s->box, keywords, value_string(n->named.name), evaluate(s, n->named.operand));
    }
    return (arguments){list_sequence(&positional), keywords};
}

static value capture(scope *s, const node *statements) {
    builder out = {.box = s->box};
    execute(s, statements, &out);
    return value_string(builder_string(&out));
}

static value call_macro(value macro, arguments given) {
    const node *definition = macro.macro.definition;
    scope *s = scope_new(macro.macro.scope);
    size_t position = 0, unused = given.positional.count + (given.keywords ? given.keywords->count : 0);
    for (const node *parameter = definition->macro.parameters; parameter; parameter = parameter->next) {
        string name = parameter->named.name;
        value v = arguments_get(s->box, given, position++, name);
        if (v.kind != VALUE_ABSENT)
            unused--;
        else
            v = parameter->named.operand ? evaluate(s, parameter->named.operand) : value_undefined(name);
        scope_set(s, name, v);
    }
    if (unused)
        sandbox_fail(s->box, "\"%.*s\" got an argument that it does not take",
                     STRING_SHOWN(definition->macro.name));
    return capture(s, definition->macro.body);
}

static value evaluate_call(scope *s, const node *n) {
    value subject = evaluate(s, n->call.subject);
    arguments given = evaluate_arguments(s, n->call.arguments);
    s->box->line = n->line;
    if (n->kind == NODE_FILTER)
        return builtin_call(s->box, filter_find(s->box, n->call.name), subject, given);
    if (n->kind == NODE_TEST)
        return builtin_call(s->box, predicate_find(s->box, n->call.name), subject, given);
    if (subject.kind == VALUE_MACRO) return call_macro(subject, given);
    if (subject.kind == VALUE_UNDEFINED)
        sandbox_refuse(s->box, "the function or method \"%.*s\"", STRING_SHOWN(subject.name));
    if (subject.kind != VALUE_BUILTIN) value_reject(s->box, subject, "something to call");
    return builtin_call(s->box, subject.builtin.function,
                        subject.builtin.self ? *subject.builtin.self : value_none(), given);
}

static value evaluate_collection(scope *s, const node *n) {
    sequence items = evaluate_arguments(s, n->children).positional;
    if (n->kind != NODE_DICT) return value_sequence(n->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE, items);
    dict *d = dict_new(s->box);
    for (size_t i = 0; i < items.count; i += 2)
        dict_set(s->box, d, sequence_at(items, i), sequence_at(items, i + 1));
    return value_dict(d);
}

static value evaluate_slice(scope *s, const node *n) {
    value subject = evaluate(s, n->slice.subject), bounds[3] = {0};
    for (int i = 0; i < 3; i++)
        if (n->slice.bounds[i]) bounds[i] = evaluate(s, n->slice.bounds[i]);
    return operator_slice(s->box, subject, bounds[0], bounds[1], bounds[2]);
}

static value evaluate_binary(scope *s, const node *n) {
    value left = evaluate(s, n->binary.left);
    if (n->kind == NODE_ITEM) return look_up(s->box, left, evaluate(s, n->binary.right), false);
    operator_kind op = n->binary.op;
    if (op == OP_OR || op == OP_AND)
        return value_truth(left) == (op == OP_OR) ? left : evaluate(s, n->binary.right);
    return operator_apply(s->box, op, left, evaluate(s, n->binary.right));
}

static value evaluate_comparison(scope *s, const node *n) {
    value left = evaluate(s, n->binary.left);
    for (const node *link = n->binary.right; link; link = link->next) {
        value right = evaluate(s, link->binary.right);
        if (!operator_compare(s->box, link->binary.op, left, right)) return value_boolean(false);
        left = right;
    }
    return value_boolean(true);
}

static const node *chosen_branch(scope *s, const node *n) {
    return value_truth(evaluate(s, n->branch.condition)) ? n->branch.then : n->branch.otherwise;
}

static value evaluate_node(scope *s, const node *n) {
    switch (n->kind) {
    case NODE_CONSTANT: return n->constant;
    case NODE_VARIABLE: return scope_get(s, n->named.name);
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT: return evaluate_collection(s, n);
    case NODE_ATTRIBUTE:
        return look_up(s->box, evaluate(s, n->named.operand), value_string(n->named.name), true);
    case NODE_SLICE: return evaluate_slice(s, n);
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST: return evaluate_call(s, n);
    case NODE_NOT: return value_boolean(!value_truth(evaluate(s, n->children)));
    case NODE_SIGN: return operator_sign(s->box, evaluate(s, n->binary.right), n->binary.op == OP_SUBTRACT);
    case NODE_ITEM:
    case NODE_BINARY: return evaluate_binary(s, n);
    case NODE_COMPARISON: return evaluate_comparison(s, n);
    case NODE_CONDITIONAL:
        n = chosen_branch(s, n);
        return n ? evaluate(s, n) : value_undefined(string_of("else"));
    default: return capture(scope_new(s), n->children);
    }
}

static value evaluate(scope *s, const node *n) {
    int line = s->box->line;
    s->box->line = n->line;
    sandbox_enter(s->box);
    value v = evaluate_node(s, n);
    sandbox_leave(s->box);
    s->box->line = line;
    return v;
}

static flow execute_if(scope *s, const node *n, builder *out) {
    do n = chosen_branch(s, n);
    while (n && n->kind == NODE_IF && !n->next); /* a chain of elifs does not count as nesting */
    return execute(s, n, out);
}

/* As in Jinja, `else` runs unless some turn reached the end of the body. */
static flow execute_for(scope *outer, const node *n, builder *out) {
    loop *l = sandbox_alloc(outer->box, 1, sizeof *l);
    *l = (loop){.syntax = n,
                .source = value_items(outer->box, evaluate(outer, n->loop.items)),
                .passed.box = outer->box};
    if (n->loop.condition) l->test_scope = scope_new(outer);
    scope *s = scope_new(outer);
    bool completed = false;
    flow result = FLOW_ON;
    for (size_t i = 0; result != FLOW_BREAK && i < loop_items(l, i + 1).count; i++) {
        s->box->line = n->line;
        l->index = i;
        scope_set(s, string_of("loop"), (value){.kind = VALUE_LOOP, .loop = l});
        assign(s, n->loop.target, sequence_at(loop_items(l, i + 1), i));
        result = execute(s, n->loop.body, out);
        completed |= result == FLOW_ON;
        scope_clear(s);
    }
    return completed ? FLOW_ON : execute(s, n->loop.otherwise, out);
}

static flow execute_node(scope *s, const node *n, builder *out) {
    s->box->line = n->line;
    sandbox_charge(s->box, 1);
    switch (n->kind) {
    case NODE_IF: return execute_if(s, n, out);
    case NODE_FOR: return execute_for(s, n, out);
    case NODE_BREAK: return FLOW_BREAK;
    case NODE_CONTINUE: return FLOW_CONTINUE;
    case NODE_SET: assign(s, n->binary.left, evaluate(s, n->binary.right)); break;
    case NODE_MACRO: scope_set(s, n->macro.name, (value){.kind = VALUE_MACRO, .macro = {n, s}}); break;
    default: print_value(out, evaluate(s, n->children));
    }
    return FLOW_ON;
}

static flow execute(scope *s, const node *statements, builder *out) {
    sandbox_enter(s->box);
    flow result = FLOW_ON;
    for (const node *n = statements; n && result == FLOW_ON; n = n->next) result = execute_node(s, n, out);
    sandbox_leave(s->box);
    return result;
}

string eval_template(sandbox *box, const node *statements, const dict *globals) {
    scope top = {.box = box, .globals = globals};
    return capture(&top, statements).string;
}
