/* Pads each row by mirroring it about its end elements: 1 2 3 4 becomes 2 | 1 2 3 4 | 3.
 *
 *   -DBUG_OFF_BY_ONE  the right side mirrors about the edge itself, and so repeats the last element
 */
#ifdef BUG_OFF_BY_ONE
#define FIRST_MIRRORED(length) ((length) - 1)
#else
#define FIRST_MIRRORED(length) ((length) - 2)
#endif

void pad_reflect(const float *x, float *out, int rows, int length, int left, int right) {
    for (int i = 0; i < rows; i++, x += length) {
        for (int j = left; j > 0; j--) *out++ = x[j];
        for (int j = 0; j < length; j++) *out++ = x[j];
        for (int j = 0; j < right; j++) *out++ = x[FIRST_MIRRORED(length) - j];
    }
}
