/* Matching arguments to a builtin's parameters, and the global functions. */
#include "text/jinja/builtins.h"

#include <time.h>

#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/unicode.h"

enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */

value arguments_get(sandbox *box, arguments given, size_t position, string name) {
    if (position < given.positional.count) return sequence_at(given.positional, position);
    const value *named = given.keywords ? dict_find(box, given.keywords, value_string(name)) : NULL;
    return named ? *named : (value){0};
}

const builtin *builtin_find(const builtin *table, string name) {
    for (; table->name && name.size; table++)
        if (table->name[0] == name.bytes[0] && string_is(name, table->name)) return table;
    return NULL;
}

value builtin_call(sandbox *box, const builtin *function, value self, arguments given) {
    invocation in = {.box = box, .self = self, .rest = given, .variant = function->variant};
    size_t unused = given.positional.count + (given.keywords ? given.keywords->count : 0);
    const char *parameter = function->parameters;
    for (size_t i = 0; *parameter && *parameter != '*'; i++) {
        string name = {parameter, NULL, strcspn(parameter, "? ")};
        in.args[i] = arguments_get(box, given, i, name);
        if (in.args[i].kind != VALUE_ABSENT)
            unused--;
        else if (parameter[name.size] != '?')
            sandbox_fail(box, "\"%s\" needs the argument \"%.*s\"", function->name, STRING_SHOWN(name));
        if (in.rest.positional.count) {
            in.rest.positional.first += in.rest.positional.stride;
            in.rest.positional.count--;
        }
        parameter += name.size + strspn(parameter + name.size, "? ");
    }
    if (unused && *parameter != '*')
        sandbox_fail(box, "\"%s\" got an argument that it does not take", function->name);
    sandbox_enter(box);
    value result = function->run(&in);
    sandbox_leave(box);
    return result;
}

static value function_raise(const invocation *in) {
    string message = print_string(in->box, in->args[0]);
    sandbox_raise(in->box, message.bytes, string_fitting(message, 4096));
}

static value function_range(const invocation *in) {
    int64_t start = 0, stop = value_need_index(in->box, in->args[0]), step = 1;
    if (in->args[1].kind != VALUE_ABSENT) {
        start = stop;
        stop = value_need_index(in->box, in->args[1]);
    }
    if (in->args[2].kind != VALUE_ABSENT) step = value_need_index(in->box, in->args[2]);
    if (step == 0) sandbox_fail(in->box, "a range's step cannot be zero");
    sequence range = operator_range(start, stop, step);
    if (range.count > MAX_RANGE) sandbox_fail(in->box, "a range has more than %d items", MAX_RANGE);
    return value_sequence(VALUE_LIST, range);
}

static void add_pairs(sandbox *box, dict *d, sequence pairs) {
    for (size_t i = 0; i < pairs.count; i++) {
        sequence pair = value_items(box, sequence_at(pairs, i));
        if (pair.count != 2) sandbox_fail(box, "expected a key and a value, not %zu items", pair.count);
        dict_set(box, d, sequence_at(pair, 0), sequence_at(pair, 1));
    }
}

/* variant: VALUE_DICT or VALUE_NAMESPACE. */
static value function_dict(const invocation *in) {
    dict *d = dict_new(in->box);
    for (size_t i = 0; i < in->rest.positional.count; i++) {
        value source = sequence_at(in->rest.positional, i);
        value_need_defined(in->box, source);
        add_pairs(in->box, d,
                  source.kind == VALUE_DICT ? dict_pairs(in->box, source.dict)
                                            : value_items(in->box, source));
    }
    if (in->rest.keywords) add_pairs(in->box, d, dict_pairs(in->box, in->rest.keywords));
    return (value){.kind = in->variant, .dict = d};
}

/* Local time. If any of the format is quoted, all of the result is. */
static value function_strftime_now(const invocation *in) {
    string format = value_need_string(in->box, in->args[0]);
    const char *terminated = sandbox_grow(in->box, format.bytes, format.size, format.size + 1, 1);
    bool quoted = false;
    for (size_t i = 0; i < format.size; i++) quoted |= string_quoted_at(format, i);

    struct tm now;
    char text[256];
    size_t size =
        localtime_r(&(time_t){time(NULL)}, &now) ? strftime(text, sizeof text, terminated, &now) : 0;
    if (size == 0 && format.size)
        sandbox_fail(in->box, "cannot write the time in %zu bytes", sizeof text - 1);
    builder out = {.box = in->box};
    builder_add_flagged(&out, (string){text, NULL, utf8_valid_prefix(text, size)}, quoted);
    return value_string(builder_string(&out));
}

void builtin_define_functions(sandbox *box, dict *globals) {
    static const builtin functions[] = {
        {"dict", "*", function_dict, VALUE_DICT},
        {"namespace", "*", function_dict, VALUE_NAMESPACE},
        {"raise_exception", "message", function_raise, 0},
        {"range", "start stop? step?", function_range, 0},
        {"strftime_now", "format", function_strftime_now, 0},
        {0},
    };
    for (const builtin *f = functions; f->name; f++)
        dict_set(box, globals, value_string(string_of(f->name)),
                 (value){.kind = VALUE_BUILTIN, .builtin = {f, NULL}});
}
