/* `mach doctor`: describes the machine, and tests and times each device, in one report to paste into a bug
 * report. So it holds nothing private: no user's or host's name, no path, and not the model's name. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>

#include "base/platform.h"
#include "base/progress.h"
#include "chat/model.h"
#include "checkpoint/goldens.h"
#include "cli/command.h"
#include "cli/device_test.h"
#include "cli/published.h"
#include "convert/encoder/codebook.h"
#include "hub/hub.h"

/* The median errors that rounding explains, with room to spare. A wrong kernel gives about 1. In a deep
 * mixture of experts, rounding also tips near-ties in routing, and those errors add up. */
static const double MAX_ERROR_OF_FOUR_LAYERS = 0.06, MAX_ERROR_OF_ANY_MODEL = 0.25;

/* Of the published pack, for a chat whose one turn is "Hi". */
enum { KNOWN_PROMPT_TOKENS = 11 };
#define KNOWN_FIRST_TOKEN "Here"

typedef struct doctor {
    const cli_options *options;
    path directory; /* of MODEL */
    checkpoint *checkpoint;
    const weights *weights;
    const device_type *cpu;
    device_test on_cpu; /* which judges the GPUs ... */
    mach_err cpu_fault; /* ... unless it failed */
    int failures;
} doctor;

/* ---- The report ---- */

/* Prints a message with the model's folder and name, and the home folder, left out. */
static void print_redacted(const doctor *d, const char *text) {
    const struct {
        const char *secret; /* or NULL */
        const char *stand_in;
    } redactions[] = {{d->directory.text, "MODEL"}, {d->options->model, "MODEL"}, {getenv("HOME"), "~"}};
    while (*text) {
        const char *start = text;
        for (size_t i = 0; i < COUNT_OF(redactions) && text == start; i++) {
            size_t length = redactions[i].secret ? strlen(redactions[i].secret) : 0;
            if (length < 2 || strncmp(text, redactions[i].secret, length) != 0) continue;
            fputs(redactions[i].stand_in, stdout);
            text += length;
        }
        if (text == start) putchar(*text++);
    }
    putchar('\n');
}

static void label(const char *name) {
    fflush(stdout);
    printf("%-16s", name);
}

static void report_failure(doctor *d, const mach_err *cause) {
    d->failures++;
    fputs("FAILED: ", stdout);
    print_redacted(d, cause->message);
}

static void report_passing_over(const doctor *d, const mach_err *cause) {
    fputs("passed over: ", stdout);
    print_redacted(d, cause->message);
}

static void report_machine(void) {
    struct utsname system = {0};
    char processor[96];
    uname(&system);
    platform_processor(processor, sizeof processor);
    label("mach");
    puts(MACH_VERSION);
    label("system");
    printf("%s %s, %s\n", system.sysname, system.release, system.machine);
    label("processor");
    printf("%s, %d cores\n", processor, platform_cores());
}

/* ---- The model ---- */

static mach_status open_model(doctor *d, mach_err *err) {
    if (!d->options->model)
        return checkpoint_synthesize(&(synthetic_options){.layers = 4, .experts = 16, .vocab = 1024},
                                     &d->checkpoint, err);
    /* The hub's messages name the model, its cache and its server in too many ways to redact. */
    const mach_status found = hub_resolve(d->options->model, &d->directory, NULL);
    if (found != MACH_OK)
        return FAIL(err, found, "it is missing or unsupported; 'mach check' or 'mach pull' says why");
    return checkpoint_open(d->directory.text, &d->checkpoint, err);
}

static void report_goldens(doctor *d) {
    mach_err cause;
    double error;
    label("goldens");
    if (!goldens_exist(d->checkpoint))
        puts("none");
    else if (goldens_compare(d->checkpoint, &error, &cause) == MACH_OK)
        printf("ok, with a relative error of %.1e\n", error);
    else
        report_failure(d, &cause);
}

/* Without a model, the devices are still described. */
static void report_model(doctor *d) {
    mach_err cause;
    mach_status status = open_model(d, &cause);
    label("model");
    if (status != MACH_OK) {
        report_failure(d, &cause);
        return;
    }
    d->weights = checkpoint_weights(d->checkpoint);
    printf("%s, %d layers, %s, %s\n", d->weights->config.architecture, d->weights->config.layers,
           checkpoint_packing(d->checkpoint), bytes_text(d->weights->bytes).text);
    if (d->options->model) report_goldens(d);
}

/* ---- The known answer ---- */

static mach_status judge_answer(mach_reply *reply, mach_err *err) {
    const mach_event *e;
    do {
        TRY(mach_reply_next(reply, -1, &e, err));
    } while (e->kind != MACH_EVENT_TOKEN && e->kind != MACH_EVENT_DONE);
    if (e->prompt_tokens == KNOWN_PROMPT_TOKENS && e->token.size == strlen(KNOWN_FIRST_TOKEN) &&
        memcmp(e->token.bytes, KNOWN_FIRST_TOKEN, e->token.size) == 0)
        return MACH_OK;
    return FAIL(
        err, MACH_ERR_FORMAT,
        "\"Hi\" makes %d tokens and is answered with token %d, where the published pack has %d and says "
        "\"" KNOWN_FIRST_TOKEN "\"",
        e->prompt_tokens, e->token.id, KNOWN_PROMPT_TOKENS);
}

static mach_status ask_known_question(const doctor *d, const device_type *device, mach_err *err) {
    engine_options options = {
        .backend = {.device = device->name, .threads = d->options->threads, .context = PAGE_TOKENS},
        .max_streams = 1,
        .speculation.off = true,
        .vision.off = true,
    };
    mach_model *model = NULL;
    mach_request *request = NULL;
    mach_reply *reply = NULL;
    mach_status status = model_open(d->directory.text, &options, NULL, &model, err);
    if (status == MACH_OK) status = mach_request_create(model, &request, err);
    if (status == MACH_OK) status = mach_request_add_message(request, "user", "Hi", NULL, err);
    if (status == MACH_OK) status = mach_request_set(request, "temperature", 0, err);
    if (status == MACH_OK) status = mach_request_set(request, "max_tokens", 1, err);
    if (status == MACH_OK) status = mach_request_submit(request, &reply, err);
    if (status == MACH_OK) status = judge_answer(reply, err);
    mach_reply_close(reply);
    mach_request_free(request);
    mach_model_close(model);
    return status;
}

/* A pack that `mach convert` made of a model of the same shape owes no particular answer. */
static bool is_published_pack(const doctor *d) {
    if (!d->options->model || !is_default_model(d->options->model, &d->weights->config)) return false;
    const sublayer *first = layer_mixer(d->weights, 0);
    const matrix *w = first->kind == SUBLAYER_DELTANET ? &first->deltanet.out : &first->attention.out;
    return w->format == MATRIX_TRELLIS && !codebook_is_converters(w->trellis.book);
}

static void report_known_answer(doctor *d, const device_type *device) {
    if (!is_published_pack(d)) return;
    mach_err cause;
    mach_status status = ask_known_question(d, device, &cause);
    label("  known answer");
    if (status == MACH_OK)
        puts("ok");
    else
        report_failure(d, &cause);
}

/* ---- Devices ---- */

static void report_error(doctor *d, const device_test *tested, const device_test *judge,
                         const char *judge_name) {
    logit_error error = device_test_compare(tested, judge, d->weights->config.vocab);
    const double limit = d->options->model ? MAX_ERROR_OF_ANY_MODEL : MAX_ERROR_OF_FOUR_LAYERS;
    bool agrees = error.prefill_median <= limit && error.decode_median <= limit;
    d->failures += !agrees;
    label("  error");
    printf("%s against %s: %.1e in prefill's median row, %.1e in decoding's, and %.1e in the worst\n",
           agrees ? "ok" : "FAILED", judge_name, error.prefill_median, error.decode_median, error.worst);
}

/* The reference would take minutes over a real model. */
static void judge_cpu(doctor *d) {
    if (d->options->model) return;
    const device_type *reference = device_table;
    while (!reference->is_reference) reference++;
    device_test exact;
    mach_err cause;
    if (device_test_run(d->weights, reference, d->options->threads, false, &exact, &cause) == MACH_OK) {
        report_error(d, &d->on_cpu, &exact, "the reference");
    } else {
        label("  error");
        report_failure(d, &cause);
    }
    free(exact.logits);
}

/* A device that is too small for the model, or lacks a kernel for it, is not a broken one. */
static void report_test(doctor *d, const device_type *device, const device_test *test,
                        const mach_err *fault) {
    label(fault->status == MACH_OK ? "  speed" : "  test");
    if (fault->status == MACH_ERR_MEMORY || fault->status == MACH_ERR_UNSUPPORTED) {
        report_passing_over(d, fault);
    } else if (fault->status != MACH_OK) {
        report_failure(d, fault);
    } else {
        printf("%.1f tokens/s of prefill, and %.1f of decoding\n", test->prefill_rate, test->decode_rate);
        if (device == d->cpu)
            judge_cpu(d);
        else if (d->cpu_fault.status == MACH_OK)
            report_error(d, test, &d->on_cpu, "the CPU");
        report_known_answer(d, device);
    }
}

static void report_device(doctor *d, const device_type *type, bool by_name) {
    device_info device;
    mach_err fault = {0};
    device_type_probe(type, &(device_query){.by_name = by_name}, &device, &fault);
    label(type->name);
    if (fault.status != MACH_OK) {
        if (by_name)
            report_failure(d, &fault);
        else
            report_passing_over(d, &fault);
        return;
    }
    printf("%s (%s), %s free\n", device.hardware, device.driver, bytes_text(device.memory_free).text);
    fflush(stdout); /* in case the driver takes the process down */
    if (!d->weights) return;
    if (type == d->cpu) {
        report_test(d, type, &d->on_cpu, &d->cpu_fault);
        return;
    }
    device_test test;
    device_test_run(d->weights, type, d->options->threads, true, &test, &fault);
    report_test(d, type, &test, &fault);
    free(test.logits);
}

mach_status command_doctor(const cli_options *options, mach_err *err) {
    const device_type *named;
    TRY(device_find(options->device, &named, err));
    doctor d = {.options = options, .cpu = device_table};
    while (d.cpu->is_gpu) d.cpu++;

    report_machine();
    report_model(&d);
    if (d.weights) device_test_run(d.weights, d.cpu, options->threads, true, &d.on_cpu, &d.cpu_fault);
    for (const device_type *type = device_table; type < device_table + device_count; type++)
        if (named ? type == named : !type->is_reference) report_device(&d, type, named != NULL);
    free(d.on_cpu.logits);
    checkpoint_close(d.checkpoint);
    fflush(stdout);
    return d.failures ? FAIL(err, MACH_ERR_DEVICE, "%d of the checks failed", d.failures) : MACH_OK;
}
