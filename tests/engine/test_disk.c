/* The disk tier, on the fake device: restarts, bad files, full disks, budgets and shared folders. */
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/platform.h"
#include "base/scratch.h"
#include "engine/disk/cache_dir.h"
#include "engine/disk/tier.h"
#include "engine/fake_device.h"

#define FOLDER "an [odd] caché/kv"

enum { PREAMBLE = 500, PROMPT = 1000, REPLY = 20 };

static job jobs[MAX_QUEUED_SAVES + 2];
static job *const chat = &jobs[0], *const other = &jobs[1];

typedef struct server {
    engine *engine;
    fake_device *device;
} server;

static server start_with(fake_options options) {
    server s;
    if (!path_is_file("model [1]/model.safetensors")) {
        scratch_write("model [1]/model.safetensors", "weights");
        scratch_write("model [1]/config.json", "{}");
    }
    options.small = options.caches = true;
    options.cache.folder = FOLDER;
    options.cache.model_folder = "model [1]";
    s.engine = fake_engine(options, &s.device);
    return s;
}

static server start(void) {
    return start_with((fake_options){0});
}

/* Unlike fake_engine_close, this leaves the cache as it is. */
static void shut_down(server s) {
    engine_wait_idle(s.engine);
    assert_int_equal(s.device->misuses, 0);
    engine_close(s.engine);
}

static disk_stats disk_of(server s) {
    return engine_statistics(s.engine).cache.disk;
}

static job *open_chat(job *j, uint64_t preamble, uint64_t question) {
    job_init(j, preamble, PREAMBLE, REPLY, FAKE_VOCAB);
    job_append(j, question, PROMPT - PREAMBLE, FAKE_VOCAB);
    return j;
}

/* On a server of its own. */
static int ask_afresh(job *j) {
    server s = start();
    int cached = fake_ask(s.engine, j);
    shut_down(s);
    return cached;
}

static glob_t files_in(const char *subfolder) {
    path pattern;
    glob_t files = {0};
    MUST(path_format(&pattern, &err, "*/kv/%s/*.kv", subfolder));
    glob(pattern.text, 0, NULL, &files);
    return files;
}

static uint64_t folder_bytes(void) {
    uint64_t bytes = 0;
    glob_t files = files_in("*");
    for (size_t i = 0; i < files.gl_pathc; i++) {
        struct stat info;
        assert_int_equal(stat(files.gl_pathv[i], &info), 0);
        assert_int_equal(info.st_mode & 077, 0);
        bytes += (uint64_t)info.st_size;
    }
    globfree(&files);
    return bytes;
}

static void a_restart_keeps_the_preamble_the_prompt_and_the_reply(void **state) {
    (void)state;
    assert_int_equal(ask_afresh(open_chat(chat, 1, 2)), 0);
    assert_int_equal(ask_afresh(chat), PROMPT - 1);
    assert_int_equal(ask_afresh(open_chat(other, 1, 3)), PREAMBLE);
    for (int turn = 0; turn < 10; turn++) {
        int before = chat->request.prompt_count, echoed = turn % 2 ? REPLY : 3;
        job_take_reply(chat, echoed);
        job_append(chat, (uint64_t)turn, 100, FAKE_VOCAB);
        assert_int_equal(ask_afresh(chat), turn % 2 ? before + REPLY - 1 : before);
    }
}

/* The fake's blocks can still be read, as after some of CUDA's errors. A reply is written only at closing. */
static void nothing_is_written_from_a_lost_device(void **state) {
    (void)state;
    server s = start();
    fake_ask(s.engine, open_chat(chat, 1, 2));
    const uint64_t written = folder_bytes();
    s.device->step_failure = MACH_ERR_DEVICE;
    generation *g;
    MUST(engine_submit(s.engine, &open_chat(other, 3, 4)->request, &g, &err));
    assert_int_equal(generation_next(g, -1, &(engine_event){0}, NULL), MACH_ERR_DEVICE);
    generation_release(g);
    shut_down(s);
    assert_int_equal(folder_bytes(), written);
}

static void a_turn_writes_only_what_is_new_and_old_turns_thin_out(void **state) {
    (void)state;
    server s = start();
    fake_ask(s.engine, open_chat(chat, 1, 2));
    assert_int_equal(disk_of(s).writes, 2);
    for (int turn = 0; turn < 30; turn++) {
        job_append(chat, (uint64_t)turn, 100, FAKE_VOCAB);
        fake_ask(s.engine, chat);
    }
    disk_stats disk = disk_of(s);
    assert_int_equal(disk.writes, 32);
    assert_in_range(disk.held.snapshots, 5, 16);
    assert_int_equal(disk.held.bytes, folder_bytes());
    glob_t pages = files_in("pages");
    assert_int_equal(pages.gl_pathc, (chat->request.prompt_count - 1) / PAGE_TOKENS);
    globfree(&pages);

    engine_clear_cache(s.engine);
    assert_int_equal(fake_ask(s.engine, open_chat(other, 1, 3)), PREAMBLE);
    assert_int_equal(fake_ask(s.engine, chat), chat->request.prompt_count - 1);
    assert_int_equal(engine_statistics(s.engine).cache.disk_hits, 2);
    fake_engine_close(s.engine, s.device);
}

typedef enum { CUT_OFF, EMPTIED, FLIPPED_FIRST, FLIPPED_LAST, VERSION, SWAPPED, PIPE, REMOVED, HARMS } harm;

static void flip_byte(const char *name, off_t offset) {
    unsigned char byte = 0;
    int file = open(name, O_RDWR);
    assert_int_equal(pread(file, &byte, 1, offset), 1);
    byte ^= 1;
    assert_int_equal(pwrite(file, &byte, 1, offset), 1);
    close(file);
}

static void do_harm(harm h, const char *name, const mapping *another) {
    struct stat info;
    assert_int_equal(stat(name, &info), 0);
    if (h == CUT_OFF || h == EMPTIED)
        assert_int_equal(truncate(name, h == CUT_OFF ? info.st_size - 1 : 0), 0);
    if (h == FLIPPED_FIRST || h == VERSION) flip_byte(name, h == VERSION ? 8 : 0);
    if (h == FLIPPED_LAST) flip_byte(name, info.st_size - 1);
    if (h == SWAPPED) MUST(file_write(name, another->data, another->size, &err));
    if (h == PIPE || h == REMOVED) assert_int_equal(unlink(name), 0);
    if (h == PIPE) assert_int_equal(mkfifo(name, 0600), 0);
}

static void bad_files_are_a_miss_and_are_written_anew(void **state) {
    (void)state;
    for (int round = 0; round < 2 * HARMS; round++) {
        const char *subfolder = round / HARMS ? "pages" : "snapshots";
        ask_afresh(open_chat(other, 7, 7));
        glob_t files = files_in(subfolder);
        mapping another;
        MUST(file_map(files.gl_pathv[0], &another, &err));
        globfree(&files);
        MUST(directory_remove(FOLDER, &err));

        ask_afresh(open_chat(chat, 1, 2));
        files = files_in(subfolder);
        for (size_t i = 0; i < files.gl_pathc; i++) do_harm(round % HARMS, files.gl_pathv[i], &another);
        globfree(&files);
        file_unmap(&another);
        server s = start();
        assert_int_equal(fake_ask(s.engine, chat), 0);
        assert_int_equal(disk_of(s).failed_reads, round == REMOVED ? 0 : 2);
        fake_engine_close(s.engine, s.device);
        assert_int_equal(ask_afresh(chat), PROMPT - 1);
        MUST(directory_remove(FOLDER, &err));
    }
}

static void a_bad_late_page_leaves_the_snapshots_before_it(void **state) {
    (void)state;
    ask_afresh(open_chat(chat, 1, 2));
    glob_t files = files_in("pages");
    for (size_t i = 0; i < files.gl_pathc; i++)
        if (strstr(files.gl_pathv[i], "-832-")) do_harm(FLIPPED_LAST, files.gl_pathv[i], NULL);
    globfree(&files);
    assert_int_equal(ask_afresh(chat), PREAMBLE);
}

static void other_weights_or_settings_miss(void **state) {
    (void)state;
    const char *const files[] = {"model [1]/model.safetensors", "model [1]/config.json",
                                 "model [1]/packed/experts/L00.safetensors"};
    ask_afresh(open_chat(chat, 1, 2));
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        scratch_write(files[i], files[i]);
        assert_int_equal(ask_afresh(chat), 0);
    }
    scratch_write(files[2], files[2]); /* only its time */
    scratch_write("model [1]/packed/experts/L0.safetensors", "stale, and never read");
    scratch_write("model [1]/README.md", "words");
    assert_int_equal(ask_afresh(chat), PROMPT - 1);

    server s = start_with((fake_options){.stateless = true});
    assert_int_equal(fake_ask(s.engine, chat), 0);
    assert_int_equal(disk_of(s).failed_reads, 0);
    shut_down(s);
}

static void another_device_or_driver_misses(void **state) {
    (void)state;
    const struct {
        const char *arithmetic_id;
        int cached;
    } devices[] = {{"NVIDIA H100; 580.65.06", 0},
                   {"NVIDIA H200; 580.65.06", 0},
                   {"NVIDIA H100; 580.82.07", 0},
                   {"llvmpipe (LLVM 15, 256 bits); Mesa 22.3.6", 0},
                   {"llvmpipe (LLVM 15, 256 bits); Mesa 22.3.7", 0},
                   {"NVIDIA H100; 580.65.06", PROMPT - 1}};
    for (size_t i = 0; i < COUNT_OF(devices); i++) {
        server s = start_with((fake_options){.arithmetic_id = devices[i].arithmetic_id});
        assert_int_equal(fake_ask(s.engine, open_chat(chat, 1, 2)), devices[i].cached);
        shut_down(s);
    }
}

static ino_t inode_of_the_note(void) {
    struct stat info = {0};
    glob_t notes = files_in("models");
    if (notes.gl_pathc) assert_int_equal(stat(notes.gl_pathv[0], &info), 0);
    globfree(&notes);
    return info.st_ino;
}

static void a_model_is_read_once_and_again_if_it_changes_behind_its_date(void **state) {
    (void)state;
    const char *file = "model [1]/model.safetensors";
    ask_afresh(open_chat(chat, 1, 2));
    for (int tries = 0; !inode_of_the_note(); tries++) { /* until the file has settled */
        assert_in_range(tries, 0, 100);
        poll(NULL, 0, 200);
        shut_down(start());
    }
    ino_t note = inode_of_the_note();
    assert_int_equal(ask_afresh(chat), PROMPT - 1);
    assert_int_equal(inode_of_the_note(), note); /* reading the model would have replaced it */

    glob_t notes = files_in("models");
    do_harm(FLIPPED_LAST, notes.gl_pathv[0], NULL);
    globfree(&notes);
    assert_int_equal(ask_afresh(chat), PROMPT - 1);
    assert_int_not_equal(inode_of_the_note(), note);

    struct stat before;
    assert_int_equal(stat(file, &before), 0);
    flip_byte(file, 3);
    assert_int_equal(utimensat(AT_FDCWD, file, (struct timespec[]){before.st_mtim, before.st_mtim}, 0), 0);
    assert_int_equal(ask_afresh(chat), 0);
}

static void requests_that_arrive_together_load_their_prefix_once(void **state) {
    (void)state;
    enum { COUNT = 4 };
    ask_afresh(open_chat(chat, 1, 2));
    server s = start();
    for (int i = 0; i < COUNT; i++) open_chat(&jobs[i], 1, 10 + (uint64_t)i);
    assert_int_equal(run_together(s.engine, jobs, COUNT).cache.disk_hits, 1);
    for (int i = 0; i < COUNT; i++) {
        fake_check(&jobs[i]);
        assert_int_equal(jobs[i].transcript.cached_tokens, PREAMBLE);
    }
    shut_down(s);
}

static void stopping_keeps_the_latest_conversations_of_more_than_fit(void **state) {
    (void)state;
    enum { BUDGET = 600000, CHATS = 10 };
    server s = start_with((fake_options){.cache.disk_bytes = BUDGET});
    for (uint64_t i = 1; i <= CHATS; i++) fake_ask(s.engine, open_chat(chat, i, 2));
    shut_down(s);
    assert_in_range(folder_bytes(), 1, BUDGET);
    assert_int_equal(ask_afresh(open_chat(chat, CHATS, 2)), PROMPT - 1);
    assert_int_equal(ask_afresh(open_chat(chat, CHATS - 1, 2)), PROMPT - 1);
    assert_int_equal(ask_afresh(open_chat(chat, 1, 2)), 0);
}

static void the_budget_holds_and_spares_what_was_used_and_what_is_not_ours(void **state) {
    (void)state;
    enum { BUDGET = 400000 }; /* about four conversations */
    scratch_write(FOLDER "/pages/notes.txt", "mine");
    scratch_write(FOLDER "/writing-1.kv-part", "left by a killed server");
    server s = start_with((fake_options){.cache.disk_bytes = BUDGET});
    fake_ask(s.engine, open_chat(chat, 1, 2));
    for (uint64_t i = 0; i < 20; i++) {
        fake_ask(s.engine, open_chat(other, 100 + i, 2));
        assert_in_range(folder_bytes(), 1, BUDGET);
        engine_clear_cache(s.engine);
        assert_int_equal(fake_ask(s.engine, chat), PROMPT - 1);
    }
    assert_int_equal(fake_ask(s.engine, open_chat(other, 100, 2)), 0);
    assert_true(disk_of(s).held.evictions > 0);
    assert_int_equal(disk_of(s).failed_reads + disk_of(s).failed_writes, 0);
    shut_down(s);
    assert_true(path_is_file(FOLDER "/pages/notes.txt"));
    assert_false(path_is_file(FOLDER "/writing-1.kv-part"));
}

static void assert_only_the_writes_fail(server s) {
    assert_int_equal(fake_ask(s.engine, open_chat(chat, 1, 2)), 0);
    assert_int_equal(disk_of(s).failed_writes, 2);
    assert_int_equal(disk_of(s).held.snapshots, 0);
    assert_int_equal(fake_ask(s.engine, chat), PROMPT - 1);
    shut_down(s);
}

static void a_disk_that_takes_nothing_costs_only_the_caching(void **state) {
    (void)state;
    scratch_write(FOLDER, "a file is in the way");
    assert_only_the_writes_fail(start());
    assert_int_equal(unlink(FOLDER), 0);
    assert_only_the_writes_fail(start_with((fake_options){.cache.disk_bytes = 1000}));

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    assert_int_equal(
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){FAKE_STATE_BYTES / FAKE_SHRINK, before.rlim_max}), 0);
    assert_only_the_writes_fail(start());
    setrlimit(RLIMIT_FSIZE, &before);
}

static void a_folder_that_is_removed_comes_back(void **state) {
    (void)state;
    server s = start();
    fake_ask(s.engine, open_chat(chat, 1, 2));
    MUST(directory_remove(FOLDER, &err));
    fake_ask(s.engine, chat);
    shut_down(s);
    assert_int_equal(ask_afresh(chat), PROMPT - 1);
}

/* Holding the folder's lock stands for a disk that never finishes a write. */
static void a_stuck_disk_holds_up_nobody_and_its_queue_is_limited(void **state) {
    (void)state;
    for (int cramped = 0; cramped < 2; cramped++) {
        server s =
            start_with((fake_options){.slots = cramped ? 2 : 0, .memory = cramped ? (size_t)300 << 20 : 0});
        int lock;
        MUST(cache_dir_lock(FOLDER, &lock, &err));
        for (size_t i = 0; i < COUNT_OF(jobs); i++) {
            job_init(&jobs[i], i + 100 * (size_t)cramped, 200, 5, FAKE_VOCAB);
            jobs[i].request.choices = 2;
            job_submit(&jobs[i], s.engine);
            fake_check(&jobs[i]);
        }
        disk_stats stuck = disk_of(s);
        close(lock);
        engine_wait_idle(s.engine);
        assert_int_equal(stuck.writes, 0);
        assert_in_range(stuck.dropped_writes, 2, cramped ? COUNT_OF(jobs) : 2);
        if (!cramped) assert_int_equal(disk_of(s).writes, MAX_QUEUED_SAVES);
        fake_engine_close(s.engine, s.device);
    }
}

/* The first two copies of a state, each of which takes SLOW_READ_MS. */
enum { SLOW_READ_MS = 4 };
static struct {
    const backend_ops *real;
    double times[2];
    int steps[2];
    int count;
} reads;

static mach_status read_slowly(backend *b, block_kind kind, int32_t id, void *bytes, mach_err *err) {
    if (kind == BLOCK_STATE && reads.count < 2) {
        reads.steps[reads.count] = ((fake_device *)b)->steps;
        reads.times[reads.count++] = platform_seconds();
        poll(NULL, 0, SLOW_READ_MS);
    }
    return reads.real->read(b, kind, id, bytes, err);
}

static void dawdle_until_read(int steps_done) {
    (void)steps_done;
    if (reads.count < 2) poll(NULL, 0, 50);
}

static void saves_go_on_beside_chained_steps_but_rest_between_copies(void **state) {
    (void)state;
    server s = start_with((fake_options){.chains = true});
    backend_ops ops = *(reads.real = s.device->base.ops);
    ops.read = read_slowly;
    s.device->base.ops = &ops;
    s.device->during_step = dawdle_until_read;
    open_chat(chat, 1, 2)->request.max_tokens = MAX_UNREAD_EVENTS - 1;
    fake_ask(s.engine, chat);
    assert_int_equal(disk_of(s).writes, 2);
    assert_true(reads.steps[1] < s.device->steps);
    assert_true(reads.times[1] - reads.times[0] >= SAVE_REST_FACTOR * SLOW_READ_MS / 1e3);
    shut_down(s);
}

static void two_servers_share_a_small_folder_under_random_traffic(void **state) {
    (void)state;
    enum { BUDGET = 600000 };
    uint64_t disk_hits = 0;
    for (uint64_t round = 0; round < 8; round++) {
        fake_options options = {.slots = 4, .context = 448, .stateless = round % 4 == 3, .chains = round > 1};
        options.memory = round % 2 ? (size_t)(options.stateless ? 16 : 150) << 20 : 0;
        options.cache =
            (cache_options){.memory_bytes = options.stateless ? 8000 : 100000, .disk_bytes = BUDGET};
        mix m = {round / 2, 30, 5, 320, 40, FAKE_VOCAB, fake_expect, NULL};
        server servers[2];
        crowd *crowds[2];
        for (int i = 0; i < 2; i++) crowds[i] = mix_start(&m, (servers[i] = start_with(options)).engine);
        for (int i = 0; i < 2; i++) mix_finish(crowds[i]);

        /* A crowd may need the blocks of every save before it is written. A lone request does not. */
        for (int i = 0; i < 2; i++) engine_wait_idle(servers[i].engine);
        job_init(chat, 100 + round, m.longest_prompt, REPLY, FAKE_VOCAB);
        fake_ask(servers[0].engine, chat);
        for (int i = 0; i < 2; i++) {
            disk_hits += engine_statistics(servers[i].engine).cache.disk_hits;
            assert_int_equal(disk_of(servers[i]).failed_writes, 0);
            fake_engine_close(servers[i].engine, servers[i].device);
        }
        assert_in_range(folder_bytes(), 1, BUDGET);
    }
    assert_true(disk_hits > 0);
}

int main(void) {
    log_set_level(LOG_ERROR);
    const struct CMUnitTest tests[] = {
        scratch_test(a_restart_keeps_the_preamble_the_prompt_and_the_reply),
        scratch_test(nothing_is_written_from_a_lost_device),
        scratch_test(a_turn_writes_only_what_is_new_and_old_turns_thin_out),
        scratch_test(bad_files_are_a_miss_and_are_written_anew),
        scratch_test(a_bad_late_page_leaves_the_snapshots_before_it),
        scratch_test(other_weights_or_settings_miss),
        scratch_test(another_device_or_driver_misses),
        scratch_test(a_model_is_read_once_and_again_if_it_changes_behind_its_date),
        scratch_test(requests_that_arrive_together_load_their_prefix_once),
        scratch_test(stopping_keeps_the_latest_conversations_of_more_than_fit),
        scratch_test(the_budget_holds_and_spares_what_was_used_and_what_is_not_ours),
        scratch_test(a_disk_that_takes_nothing_costs_only_the_caching),
        scratch_test(a_folder_that_is_removed_comes_back),
        scratch_test(a_stuck_disk_holds_up_nobody_and_its_queue_is_limited),
        scratch_test(saves_go_on_beside_chained_steps_but_rest_between_copies),
        scratch_test(two_servers_share_a_small_folder_under_random_traffic),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
