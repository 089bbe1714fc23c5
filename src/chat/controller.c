/* The constraints of a reply, and the controller that applies them to one choice: vLLM's logits processor and
 * stop checker in one. A *matcher* is a grammar's state, as in XGrammar. The *answer* is what follows the
 * reasoning, and the *closing* tokens are those that end a think block. */
#include "chat/controller.h"

#include "chat/model_internal.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

enum { ANSWER_RESERVE_FROM = 256 }; /* a smaller max_tokens reserves nothing for its answer */

/* The tools that may be called. With tool_choice none they stay in the prompt, which keeps the cache. */
static size_t list_tools(const conversation *c, grammar_tool *out, bool *strict) {
    bool restricted = false;
    for (size_t i = 0; i < c->tool_count; i++) restricted |= c->tools[i].allowed;
    size_t count = 0;
    for (const chat_tool *t = c->tools; t != c->tools + c->tool_count; t++) {
        if (restricted ? !t->allowed : t->unavailable) continue;
        out[count++] = (grammar_tool){.name = t->name, .parameters = t->schema, .strict = t->strict};
        *strict |= t->strict || restricted || t->kind != TOOL_FUNCTION;
    }
    return count;
}

static mach_status compile(reply_constraints *r, const mach_request *request, grammar_tool *tools,
                           mach_err *err) {
    const conversation *c = &request->conversation;
    if (request->answer && c->continues_last && conversation_last(c)->text.size)
        return FAIL(err, MACH_ERR_ARGUMENT,
                    "a JSON format cannot continue the assistant's message; leave out one or the other");
    bool strict = false;
    size_t count = tools && request->calling != GRAMMAR_NO_CALL ? list_tools(c, tools, &strict) : 0;
    if (!count && request->calling == GRAMMAR_MUST_CALL)
        return FAIL(err, MACH_ERR_ARGUMENT, "tool_choice asks for a call, but there is no tool to call");
    r->calling = count ? request->calling : GRAMMAR_NO_CALL;
    r->free_text = !request->answer;
    if (!tools && !request->answer) return MACH_OK;

    r->constrained =
        !r->free_text || r->calling == GRAMMAR_MUST_CALL || request->tool_grammar || strict || !count;
    grammar_spec spec = {.answer = request->answer,
                         .tools = tools,
                         .tool_count = count,
                         .syntax = r->model->format.syntax,
                         .calling = r->calling,
                         .parallel = r->parallel_calls};
    return grammar_compile(r->model->grammars, &spec, &r->grammar, err);
}

/* A model that is caught in a loop would think until the limit, so a quarter of `max_tokens` is reserved
 * for the answer. */
static mach_status plan_thinking_budget(reply_constraints *r, const mach_request *request, int max_tokens,
                                        mach_err *err) {
    const mach_model *m = r->model;
    r->thinking_budget = conversation_forbids_thinking(&request->conversation) ? 0 : request->thinking_budget;
    if (max_tokens >= ANSWER_RESERVE_FROM && !request->ignore_eos)
        r->thinking_budget = MIN(r->thinking_budget, max_tokens - max_tokens / 4);
    if (m->think_close < 0) return MACH_OK;

    char words[MAX_MARKER_BYTES + sizeof "\n\n\n"];
    snprintf(words, sizeof words, "\n%s\n\n", m->format.syntax->think_close);
    token_list tokens = {0};
    mach_status status = tokenizer_encode(m->tokenizer, words, strlen(words), NULL, &tokens, err);
    for (size_t i = 0; i < tokens.count && i < MAX_CLOSING_TOKENS; i++)
        r->closing[r->closing_count++] = tokens.ids[i];
    free(tokens.ids);
    return status;
}

static mach_status find_stop_tokens(reply_constraints *r, const mach_request *request, mach_err *err) {
    const tokenizer *t = r->model->tokenizer;
    token_list tokens = {0};
    mach_status status = MACH_OK;
    for (size_t i = 0; i < request->stop_count && status == MACH_OK; i++)
        status = tokenizer_encode(t, request->stops[i].text, request->stops[i].size, NULL, &tokens, err);
    for (size_t i = 0; i < tokens.count && r->stop_token_count < MAX_STOPS; i++)
        if (tokenizer_is_special(t, tokens.ids[i]) && tokens.ids[i] != r->model->think_close)
            r->stop_tokens[r->stop_token_count++] = tokens.ids[i];
    free(tokens.ids);
    return status;
}

mach_status constraints_open(reply_constraints *r, const mach_request *request, int prompt_tokens,
                             mach_err *err) {
    *r = (reply_constraints){
        .model = request->model,
        .end_count = request->ignore_eos ? 0 : request->model->end_count,
        .parallel_calls = request->parallel_calls,
    };
    int context_left = engine_context(r->model->engine) - prompt_tokens;
    TRY(plan_thinking_budget(r, request, MIN(context_left, request->max_tokens), err));
    TRY(find_stop_tokens(r, request, err));

    size_t count = request->conversation.tool_count;
    grammar_tool *tools = count ? calloc(count, sizeof *tools) : NULL;
    mach_status status = count && !tools ? FAIL_MEMORY(err) : compile(r, request, tools, err);
    free(tools);
    return status;
}

void constraints_close(reply_constraints *r) {
    grammar_release(r->grammar);
}

static bool is_end(const reply_constraints *r, int32_t token) {
    return tokens_contain(token, r->model->end_tokens, r->end_count);
}

static bool opens_call(const reply_constraints *r, int32_t token) {
    return token == r->model->call_open && r->calling != GRAMMAR_NO_CALL;
}

void constraints_parse_token(const reply_constraints *r, reply_parser *p, int32_t token, parser_output *out) {
    size_t size;
    const char *bytes = tokenizer_bytes(r->model->tokenizer, token, &size);
    if (is_end(r, token))
        reply_parser_feed(p, token, "", 0, out);
    else if (tokenizer_is_special(r->model->tokenizer, token) && !opens_call(r, token))
        reply_parser_feed_control(p, token, bytes, size, out);
    else
        reply_parser_feed(p, token, bytes, size, out);
}

static size_t mask_bytes(const reply_constraints *r) {
    return CEIL_DIV((size_t)tokenizer_size(r->model->tokenizer), 32) * sizeof(uint32_t);
}

static void allow(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1U << token % 32;
}

/* Starts forcing the closing tokens. The model has not chosen to close, so it must then answer. */
static void close_reasoning(choice_controller *c) {
    c->now.forced = c->constraints->closing_count;
    c->now.owes_answer = true;
}

/* Closes the think block once the budget is spent. An unfinished UTF-8 character gets three
 * more tokens to end. */
static void check_budget(choice_controller *c) {
    int grace = c->now.parser.decoder.size ? 3 : 0;
    if (!c->now.forced && is_reasoning(&c->now.parser) &&
        c->now.reasoning_tokens - grace >= c->constraints->thinking_budget)
        close_reasoning(c);
}

mach_status choice_controller_open(choice_controller *c, const reply_constraints *constraints,
                                   const reply_parser *parser, mach_err *err) {
    *c = (choice_controller){
        .constraints = constraints, .now.parser = *parser, .mask = malloc(mask_bytes(constraints))};
    if (!c->mask) return FAIL_MEMORY(err);
    check_budget(c);
    return constraints->constrained ? matcher_open(constraints->grammar, &c->matcher, err) : MACH_OK;
}

void choice_controller_close(choice_controller *c) {
    matcher_close(c->matcher);
    free(c->mask);
}

/* A grammar knows only text and end tokens. This adds the other control tokens that have a meaning here. */
static void allow_control_tokens(choice_controller *c) {
    const reply_constraints *r = c->constraints;
    const mach_model *m = r->model;
    const reply_parser *p = &c->now.parser;
    if (p->part == PART_UNDECIDED) allow(c->mask, m->think_open);
    bool may_call =
        !p->in_call && !p->calls && !p->decoder.size && (r->free_text || !p->has_text) && !p->held_size;
    if (may_call && m->call_open >= 0 && opens_call(r, m->call_open)) allow(c->mask, m->call_open);
    bool may_end = m->end_count && sampling_allows(c->mask, m->end_tokens[0]);
    for (int i = 0; may_end && !p->calls && !p->in_call && i < r->stop_token_count; i++)
        allow(c->mask, r->stop_tokens[i]);
}

static void forbid(uint32_t *mask, const int32_t *tokens, int count) {
    for (int i = 0; i < count; i++) mask[tokens[i] / 32] &= ~(1U << tokens[i] % 32);
}

static const uint32_t *next_mask(void *self) {
    choice_controller *c = self;
    const reply_constraints *r = c->constraints;
    const reply_parser *p = &c->now.parser;
    if (c->now.forced) {
        memset(c->mask, 0, mask_bytes(r));
        allow(c->mask, r->closing[r->closing_count - c->now.forced]);
        return c->mask;
    }
    bool unanswered = c->now.owes_answer && !p->has_text && !p->held_size && !p->in_call && !p->calls;
    if (is_reasoning(p) || (!c->matcher && !unanswered)) return NULL;
    if (c->matcher) {
        matcher_mask(c->matcher, c->mask);
        allow_control_tokens(c);
    } else {
        memset(c->mask, 0xFF, mask_bytes(r));
    }
    if (unanswered && r->free_text) {
        forbid(c->mask, r->model->end_tokens, r->end_count);
        forbid(c->mask, r->stop_tokens, r->stop_token_count);
    }
    return c->mask;
}

/* A model that ends its turn inside its reasoning has finished thinking, and forgotten to answer. */
static int32_t replace(void *self, int32_t token) {
    choice_controller *c = self;
    const reply_constraints *r = c->constraints;
    bool ends = is_end(r, token) || tokens_contain(token, r->stop_tokens, r->stop_token_count);
    if (!ends || !is_reasoning(&c->now.parser)) return token;
    close_reasoning(c);
    return r->closing[0];
}

/* The matcher sees the answer alone: not the think block, nor the newlines that are forced after it. */
static bool advance(void *self, int32_t token) {
    choice_controller *c = self;
    const reply_constraints *r = c->constraints;
    reply_parser *p = &c->now.parser;
    bool was_reasoning = is_reasoning(p), was_forced = c->now.forced > 0;
    constraints_parse_token(r, p, token, NULL);
    c->now.reasoning_tokens += was_reasoning;
    c->now.forced = p->in_call ? 0 : c->now.forced - was_forced;
    check_budget(c);
    if (p->stopped) return false;
    if (!c->matcher) return r->parallel_calls || !p->calls;

    if (p->catch_up_size) { /* a call has opened where no mask applied */
        matcher_restart(c->matcher);
        return matcher_feed(c->matcher, p->opening, p->catch_up_size);
    }
    if (was_reasoning || was_forced || is_reasoning(p)) return true;
    const char *marker = p->options.syntax->call_open;
    if (opens_call(r, token)) return matcher_feed(c->matcher, marker, strlen(marker));
    return !model_ends_turn(r->model, token) && matcher_advance(c->matcher, token);
}

/* A stop string may end anywhere, and the only call at any of its tokens. With ignore_eos, a grammar still
 * ends at an end token. */
static bool may_stop(void *self) {
    const choice_controller *c = self;
    const reply_constraints *r = c->constraints;
    const reply_parser *p = &c->now.parser;
    return p->options.stop_count > 0 || (c->matcher ? r->end_count == 0 : !r->parallel_calls && p->in_call);
}

static void save(void *self) {
    choice_controller *c = self;
    c->saved = c->now;
    if (c->matcher) matcher_save(c->matcher);
}

static void restore(void *self) {
    choice_controller *c = self;
    c->now = c->saved;
    if (c->matcher) matcher_restore(c->matcher);
}

/* A mask allows every tokenization of a text. So the text is forced if each allowed token is a prefix of
 * the longest, which is the one that a model usually takes. Returns that token, or -1. */
static int32_t forced_token(const reply_constraints *r, const uint32_t *mask) {
    int32_t longest = -1;
    const char *text = "";
    size_t text_size = 0;
    for (size_t word = 0, words = mask_bytes(r) / sizeof *mask; word < words; word++) {
        for (uint32_t bits = mask[word]; bits; bits &= bits - 1) {
            int32_t token = (int32_t)(32 * word) + __builtin_ctz(bits);
            if (token >= tokenizer_size(r->model->tokenizer)) break;
            size_t size;
            const char *bytes = tokenizer_bytes(r->model->tokenizer, token, &size);
            if (memcmp(bytes, text, MIN(size, text_size)) != 0) return -1;
            if (size > text_size) longest = token, text = bytes, text_size = size;
        }
    }
    return longest;
}

static int jump_forward(void *self, int32_t *tokens, int max) {
    choice_controller *c = self;
    int count = 0;
    save(c);
    while (count < max) {
        const uint32_t *mask = next_mask(c);
        int32_t token = mask ? forced_token(c->constraints, mask) : -1;
        if (token < 0 || !advance(c, token)) break;
        tokens[count++] = token;
    }
    restore(c);
    return count;
}

controller choice_controller_callbacks(choice_controller *c) {
    return (controller){
        .self = c,
        .replace = replace,
        .advance = advance,
        .mask = next_mask,
        .may_stop = may_stop,
        .save = save,
        .restore = restore,
        .jump_forward = jump_forward,
    };
}
