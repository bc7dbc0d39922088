// Packed weights in shared memory, decoded exactly into the tensor cores' left operand.
//
// Read as a 16-bit float, a byte b is the subnormal b·2^−133 (bfloat16) or b·2^−24 (float16). So one byte
// permutation puts two codes in the halves of a register, and one paired multiply-add brings both into the
// normal range and subtracts their zero point. What comes out is the level divided by UNIT.

constexpr int GROUP = 32;  // weights along the depth that share a scale
constexpr int PANEL = 16;  // rows that are stored side by side

// One thread's share of a group of a panel. The four threads of a quad hold the same two rows.
struct Fragment {
    // Of each 16 along the depth: pair `member` of both rows, then pair `member` + 4 of both.
    unsigned pairs[2][4];
    float scales[2];
};

struct Lane {
    int index, quad, member;
};

constexpr unsigned twice(unsigned half) { return half * 0x10001; }

// The largest power of two, divided by 2^shift.
constexpr unsigned top_power(int shift) { return twice(FLOAT16 ? 0x7800 - (shift << 10) : 0x7F00 - (shift << 7)); }

constexpr float INTEGER_UNIT = FLOAT16 ? 512 : 64;
constexpr unsigned NEGATED = twice(0x8000);

// Most formats give a thread neighbouring rows, whose words it reads in one load.
struct NeighbouringRows {
    static int row(Lane lane, int which) { return 2 * lane.quad + which; }

    static uint2 words(const unsigned char* panel, int word, Lane lane) {
        return reinterpret_cast<const uint2*>(panel)[word * PANEL / 2 + lane.quad];
    }

    static unsigned scale_pair(const unsigned char* panel, int group, Lane lane) {
        return reinterpret_cast<const unsigned*>(panel)[group * PANEL / 2 + lane.quad];
    }

    static void set_scales(Fragment& fragment, unsigned bfloat16_pair) {
        fragment.scales[0] = __uint_as_float(bfloat16_pair << 16);
        fragment.scales[1] = __uint_as_float(bfloat16_pair & 0xFFFF0000);
    }

    // Bytes 0 and 1 of a word, or 2 and 3, each in a half.
    static unsigned spread(unsigned word, Lane lane) { return permute(word, 0, 0x4140 + lane.member % 2 * 0x0202); }
};

struct Codec_int4 : NeighbouringRows {
    static constexpr int BITS = 4;
    static constexpr bool GROUPED = true;
    static constexpr float UNIT = INTEGER_UNIT;

    static Fragment decode(const unsigned char* codes, const unsigned char* scales, int group, Lane lane) {
        Fragment fragment;
        const unsigned both = scale_pair(scales, group, lane);
        set_scales(fragment, and_or(both, twice(0x0FFF), twice(0x3000)));
        const unsigned offsets = paired_fma(both >> 8 & twice(0xF0), top_power(4) | NEGATED, 0);
        const int shift = lane.member / 2 * 4;  // a word's last four codes are its high nibbles
        const unsigned mask = twice(0x0F) << shift, factor = top_power(shift);
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            const uint2 rows = words(codes, 4 * group + word, lane);
            unsigned* pairs = &fragment.pairs[word / 2][word % 2 * 2];
            pairs[0] = paired_fma(spread(rows.x, lane) & mask, factor, repeat_half(offsets, 0));
            pairs[1] = paired_fma(spread(rows.y, lane) & mask, factor, repeat_half(offsets, 1));
        }
        return fragment;
    }
};

struct Codec_int8 : NeighbouringRows {
    static constexpr int BITS = 8;
    static constexpr bool GROUPED = true;
    static constexpr float UNIT = INTEGER_UNIT;

    static Fragment decode(const unsigned char* codes, const unsigned char* scales, int group, Lane lane) {
        constexpr unsigned OFFSET = twice(FLOAT16 ? 0xB400 : 0xC000);  // −128 / UNIT
        Fragment fragment;
        set_scales(fragment, scale_pair(scales, group, lane));
#pragma unroll
        for (int eighth = 0; eighth < 4; ++eighth) {
            const uint2 rows = words(codes, 8 * group + 2 * eighth + lane.member / 2, lane);
            unsigned* pairs = &fragment.pairs[eighth / 2][eighth % 2 * 2];
            pairs[0] = paired_fma(spread(rows.x, lane), top_power(0), OFFSET);
            pairs[1] = paired_fma(spread(rows.y, lane), top_power(0), OFFSET);
        }
        return fragment;
    }
};

struct Codec_float8_e4m3fn : NeighbouringRows {
    static constexpr int BITS = 8;
    static constexpr bool GROUPED = false;
    static constexpr float UNIT = 256;

    // From two finite codes with their signs extended. Their other bits move to the exponent and the fraction.
    static unsigned widen(unsigned codes) {
        if (FLOAT16) return codes << 7 & twice(0xBF80);
        return paired_fma(codes << 4 & twice(0x87F0), twice(0x7780), NEGATED);  // times 2^112
    }

    static Fragment decode(const unsigned char* codes, const unsigned char*, int group, Lane lane) {
        Fragment fragment;
        unsigned squares[4];  // two rows by two depths
        load_matrices<true>(squares, codes + (GROUP * group + lane.index) * PANEL);
#pragma unroll
        for (int eighth = 0; eighth < 4; ++eighth) {
            unsigned* pairs = &fragment.pairs[eighth / 2][eighth % 2 * 2];
            pairs[0] = widen(permute(squares[eighth], 0, 0xA280));
            pairs[1] = widen(permute(squares[eighth], 0, 0xB391));
        }
        return fragment;
    }
};

struct Codec_bfloat16 : NeighbouringRows {
    static constexpr int BITS = 16;
    static constexpr bool GROUPED = false;
    static constexpr float UNIT = 1;

    static Fragment decode(const unsigned char* codes, const unsigned char*, int group, Lane lane) {
        Fragment fragment;
#pragma unroll
        for (int eighth = 0; eighth < 4; ++eighth) {
            const uint2 rows = words(codes, 16 * group + 4 * eighth + lane.member, lane);
            unsigned* pairs = &fragment.pairs[eighth / 2][eighth % 2 * 2];
            pairs[0] = rows.x;
            pairs[1] = rows.y;
        }
        return fragment;
    }
};

struct Codec_float16 {
    static constexpr int BITS = 16;
    static constexpr bool GROUPED = false;
    static constexpr float UNIT = 1;

    static int row(Lane lane, int which) { return lane.quad + 8 * which; }

    static Fragment decode(const unsigned char* codes, const unsigned char*, int group, Lane lane) {
        Fragment fragment;
        const int depth = GROUP * group + lane.index / 16 * 8 + lane.index % 8, first_row = lane.index & 8;
#pragma unroll
        for (int half = 0; half < 2; ++half)
            load_matrices<true>(fragment.pairs[half], codes + ((depth + 16 * half) * PANEL + first_row) * 2);
        return fragment;
    }
};
