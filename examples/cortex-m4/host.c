/* In place of board.c, so that the same program runs on this machine. Nothing is measured here. */
#include "board.h"

cost measure(void (*work)(void)) {
    const cost unknown = {0, 0};
    work();
    return unknown;
}
