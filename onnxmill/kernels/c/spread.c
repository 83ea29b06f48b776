// Shares items out among threads. Each walks a range of its own, so that it can fetch ahead, and
// then helps with the others' ranges.
#include <stdatomic.h>

#include "operator.h"

enum { MOST_THREADS = 256, NANOSECONDS_PER_THREAD = 1500 };

typedef struct {
    void (*work)(const void *, int64_t);
    const void *job;
    size_t threads;
    struct Range {
        _Alignas(128) _Atomic int64_t next;
        int64_t end;
    } *ranges;
} Shares;

static void take_items(void *data, size_t thread) {
    const Shares shares = *(Shares *)data;
    for (size_t turn = 0; turn < shares.threads; turn++) {
        struct Range *range = shares.ranges + (thread + turn) % shares.threads;
        // Several at a time while many are left, since taking any waits for all earlier stores.
        for (int64_t left; (left = range->end - atomic_load(&range->next)) > 0;) {
            int64_t count = parts(left, 8), item = atomic_fetch_add(&range->next, count);
            for (int64_t end = least(item + count, range->end); item < end; item++)
                shares.work(shares.job, item);
        }
    }
}

void spread(Call *call, int64_t items, int64_t cost, void (*work)(const void *, int64_t),
            const void *job) {
    int64_t threads =
        least(least(call->threads, MOST_THREADS), least(items, cost / NANOSECONDS_PER_THREAD));
    if (threads <= 1) {
        for (int64_t item = 0; item < items; item++) work(job, item);
        return;
    }
    struct Range ranges[MOST_THREADS];
    for (int64_t i = 0; i < threads; i++) {
        atomic_init(&ranges[i].next, items * i / threads);
        ranges[i].end = items * (i + 1) / threads;
    }
    Shares shares = {work, job, (size_t)threads, ranges};
    call->parallel(call, take_items, shares.threads, &shares);
}
