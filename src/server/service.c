/* Opening and closing what all exchanges share. */
#include "server/service.h"

#include <time.h>

#include "server/last_completion.h"
#include "server/warmups.h"

mach_status service_open(service *s, mach_model *model, const service_options *options, mach_err *err) {
    *s = (service){.options = *options, .started = (long long)time(NULL)};
    TRY(residency_open(model, options->any_device, &s->residency, err));
    TRY(item_store_open(&s->items, err));
    s->warmups = warmups_open();
    s->last_completion = completion_record_open();
    return s->warmups && s->last_completion ? MACH_OK : FAIL_MEMORY(err);
}

void service_close(service *s) {
    completion_record_close(s->last_completion);
    warmups_close(s->warmups);
    item_store_close(s->items);
    residency_close(s->residency);
}

bool service_tend(const service *s) {
    warmups_tend(s->warmups);
    return residency_close_lost(s->residency);
}
