// Sorts a step's slots by expert, and cuts them into jobs. The order within an expert is left to chance,
// which no result depends on. There is one workgroup.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ACCESSORS(expert_route, 4)
ACCESSORS(product_job, 4)
ARGUMENTS(group_args);

const uint MAX_EXPERTS = 512;

shared uint counts[MAX_EXPERTS], next_place[MAX_EXPERTS], jobs_used;

void main() {
    STRIDED (e, args.experts) counts[e] = 0;
    barrier();
    STRIDED (slot, args.slots) atomicAdd(counts[load_expert_route(args.routes, slot).expert], 1);
    barrier();

    STRIDED (e, args.experts) {
        uint first = 0, job = 0;
        for (uint earlier = 0; earlier < e; earlier++) {
            first += counts[earlier];
            job += (counts[earlier] + args.job_size - 1) >> findLSB(args.job_size);
        }
        next_place[e] = first;
        for (uint done = 0; done < counts[e]; done += args.job_size)
            store_product_job(args.jobs, job++,
                              product_job(e, first + done, min(args.job_size, counts[e] - done)));
        if (e == args.experts - 1) jobs_used = job;
    }
    barrier();

    STRIDED (job, args.job_count)
        if (job >= jobs_used) store_product_job(args.jobs, job, product_job(0, 0, 0));
    STRIDED (slot, args.slots) {
        uint expert = load_expert_route(args.routes, slot).expert;
        store_uint(args.order, atomicAdd(next_place[expert], 1), slot);
    }
}
