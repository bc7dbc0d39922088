// activation(sum · row scale + bias), rounded once, for four neighbouring results.

// In the order of `hopper/__init__.py`'s tables.
enum Activation { NONE, RELU, GELU, GELU_TANH, SILU, SIGMOID, TANH };
enum Type { FLOAT32_TYPE, FLOAT16_TYPE, BFLOAT16_TYPE };

float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

float activate(float x, Activation activation) {
    switch (activation) {
        case RELU: return x < 0.0f ? 0.0f : x;
        case GELU: return 0.5f * x * (1.0f + erff(x * 0.7071067811865476f));
        case GELU_TANH: return x * sigmoid(1.5957691216057308f * (x + 0.044715f * x * x * x));
        case SILU: return x * sigmoid(x);
        case SIGMOID: return sigmoid(x);
        case TANH: return tanhf(x);
        default: return x;
    }
}

float load_as_float32(const void* array, int index, Type type) {
    if (type == FLOAT32_TYPE) return static_cast<const float*>(array)[index];
    const unsigned short bits = static_cast<const unsigned short*>(array)[index];
    return type == FLOAT16_TYPE ? widen_float16(bits) : __uint_as_float(bits << 16);
}

struct Output {
    void* results;
    const float* row_scales;
    const void* bias;
    int rows, columns;
    Activation activation;
    Type type, bias_type;
};

class Epilogue {
    const Output& output;
    const int column;
    float scales[4], biases[4];

public:
    Epilogue(const Output& output, int column) : output(output), column(column) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const bool within = column + i < output.columns;
            scales[i] = within && output.row_scales ? output.row_scales[column + i] : 1.0f;
            biases[i] = within && output.bias ? load_as_float32(output.bias, column + i, output.bias_type) : -0.0f;
        }
    }

    void store(int row, float4 sums) const {
        float values[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] = values[i] * scales[i] + biases[i];
        if (output.activation != NONE) {
#pragma unroll
            for (int i = 0; i < 4; ++i) values[i] = activate(values[i], output.activation);
        }
        const long long first = (long long)row * output.columns + column;
        if (output.type == FLOAT32_TYPE) {
            write<float>(first, float4{values[0], values[1], values[2], values[3]});
        } else {
            const bool is_float16 = output.type == FLOAT16_TYPE;
            const uint2 pairs = {round_pair(values[0], values[1], is_float16),
                                 round_pair(values[2], values[3], is_float16)};
            write<unsigned short>(first, pairs);
        }
    }

private:
    template <typename Element, typename Four>
    void write(long long first, Four four) const {
        Element* place = static_cast<Element*>(output.results) + first;
        if (output.columns % 4 == 0) {
            if (column < output.columns) *reinterpret_cast<Four*>(place) = four;
            return;
        }
        Element elements[4];
        memcpy(elements, &four, sizeof four);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (column + i < output.columns) place[i] = elements[i];
    }
};
