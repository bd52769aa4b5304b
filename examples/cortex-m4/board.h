typedef struct {
    long instructions, stack;
} cost;

/* Runs `work`, and says what it took. */
cost measure(void (*work)(void));
