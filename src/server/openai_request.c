/* The request fields that chat and text completions share. */
#include <stdlib.h>

#include "server/openai.h"

/* OpenAI's, and other servers'. */
static const unsupported_field unsupported[] = {
    {"functions", "this older spelling of tools", {"[]"}},
    {"function_call", "this older spelling of tools", {"\"none\"", "\"auto\""}},
    {"web_search_options", "web searches", {0}},
    {"modalities", "replies other than text", {"[\"text\"]", "[]"}},
    {"audio", "replies other than text", {0}},
    {"suffix", "insertions before a suffix", {"\"\""}},
    {"structured_outputs", "constraints other than response_format", {0}},
    {"guided_json", "constraints other than response_format", {0}},
    {"guided_regex", "constraints other than response_format", {0}},
    {"guided_choice", "constraints other than response_format", {0}},
    {"guided_grammar", "constraints other than response_format", {0}},
    {"json_schema", "constraints other than response_format", {0}},
    {"grammar", "constraints other than response_format", {"\"\""}},
    {"use_beam_search", "beam searches", {"false"}},
    {"min_tokens", "minimum lengths", {"0"}},
    {"stop_token_ids", "stops other than strings", {"[]"}},
    {"include_stop_str_in_output", "stop strings in the reply", {"false"}},
    {"skip_special_tokens", "control tokens in the text", {"true"}},
    {"prompt_logprobs", "scores other than by echo and logprobs", {0}},
    {"truncate_prompt_tokens", "shortened prompts", {0}},
    {"chat_template", "templates other than the model's", {0}},
    {0},
};

static mach_status read_choices(field body, mach_request *request) {
    TRY(read_setting(field_member(body, "n"), "n", request));
    field best_of = field_member(body, "best_of");
    if (best_of.value && field_number(best_of) != 1 && field_number(best_of) != request->choices)
        return REFUSE(best_of, "must be left out: Mach returns every choice that it generates");
    return MACH_OK;
}

mach_status openai_begin(exchange *x, field body, const openai_form *form, size_t prompts,
                         openai_reply **out) {
    TRY(refuse_unsupported(body, unsupported));
    TRY(read_request(x, body));
    TRY(read_choices(body, x->request));
    TRY(read_format(x, field_member(body, "response_format"), false));

    size_t count = prompts * (size_t)x->request->choices;
    openai_reply *r = calloc(1, sizeof *r + count * sizeof *r->choices);
    if (!r) return FAIL_MEMORY(&x->error.cause);
    x->state = *out = r;
    r->form = form;
    r->choice_count = (int)count;

    field options = field_member(body, "stream_options");
    TRY(field_allow(options, json_type_object));
    TRY(field_flag(field_member(options, "include_usage"), &r->include_usage));
    return field_flag(field_member(body, "return_token_ids"), &r->return_token_ids);
}
