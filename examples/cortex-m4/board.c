/* Start-up and measuring on QEMU's MPS2 AN386, a Cortex-M4. */
#include <stdint.h>

#include "board.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define SYSTICK_VALUE REGISTER(0xE000E018)

enum { TICKS = 0xFFFFFF, INSTRUCTIONS_IN_A_TICK = 40, WATCHED_WORDS = 4096, PAINT = 0x5A5A5A5A };

void _start(void);

static void reset(void) {
    COPROCESSOR_ACCESS |= 0xFu << 20; /* the FPU */
    __asm__ volatile("dsb; isb");
    SYSTICK_RELOAD = TICKS;
    SYSTICK_CONTROL = 5; /* on, at the processor's clock */
    _start();
}

static const struct {
    uint32_t stack_top;
    void (*reset)(void);
} vectors __attribute__((section(".vectors"), used)) = {0x20400000, reset};

/* The stack's depth shows in how much of a pattern below it has been overwritten. */
cost measure(void (*work)(void)) {
    volatile uint32_t *top, *word;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (word = top - WATCHED_WORDS; word < top; word++) *word = PAINT;
    const uint32_t start = SYSTICK_VALUE;
    work();
    const uint32_t ticks = (start - SYSTICK_VALUE) & TICKS;
    for (word = top - WATCHED_WORDS; word < top && *word == PAINT; word++) continue;
    const cost used = {(long)ticks * INSTRUCTIONS_IN_A_TICK, 4 * (long)(top - word)};
    return used;
}
