/* The nearest byte to a number with 24 binary places. A ReLU needs no more than this, since its zero is 0. */
static inline uint8_t to_byte(int64_t fixed) {
    const int32_t level = (int32_t)((fixed + (1 << 23)) >> 24);
    return (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
}
