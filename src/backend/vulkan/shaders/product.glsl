// What the products share. A workgroup is (block of the matrix's rows, job).

ACCESSORS(product_job, 4)
ARGUMENTS(product_args);

product_job own_job(uint size) {
    if (args.jobs != 0) return load_product_job(args.jobs, gl_WorkGroupID.y);
    uint first = gl_WorkGroupID.y * size;
    return product_job(0, first, min(size, args.slots - first));
}

// Past the job's end its last slot repeats, so that loads need no guard.
uint slot_of(product_job job, uint i) {
    uint place = job.first + min(i, job.count - 1);
    return args.order != 0 ? load_uint(args.order, place) : place;
}
