/* For gperftools to profile: two callers of one loop, of which one keeps its memory. */
#include <stdlib.h>
#include <time.h>

#define NOINLINE __attribute__((noinline))

static volatile long sink;
static void *volatile block;

NOINLINE void spin(int milliseconds)
{
    for (clock_t end = clock() + milliseconds * (CLOCKS_PER_SEC / 1000); clock() < end;)
        for (long i = 0; i < 1000000; i++)
            sink += i;
}

NOINLINE void keep(void)
{
    for (int i = 0; i < 60; i++)
        block = malloc(1000);
    spin(150);
}

NOINLINE void churn(void)
{
    for (int i = 0; i < 60; i++)
        free(block = malloc(50000));
    spin(150);
}

int main(void)
{
    keep();
    churn();
}
