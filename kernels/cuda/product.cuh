// One recurrent product: from the owners of its operand, through the tensor cores, to the owners of
// its results. `Operand` and `Results` are the two sides of the exchange.

template <class Shape, template <class> class Operand, template <class> class Results>
struct Product {
    static constexpr int ROW_WARPS = ROW_THREADS / 32;
    static constexpr int OPERAND_WARPS = ceil_div(units_of(Shape::OPERAND_WIDTH), 32 * SPAN);
    static constexpr bool GATHERS = PEERS > 1 && !Shape::SCATTERS;

    Resident<Shape> weights;
    Operand<Shape> operand;
    Results<Shape> results;
    float tile_factor = 1.0f;

    DEVICE void start(const Seat& seat, const Element* matrix) {
        operand.start(seat);
        results.start(seat);
        if constexpr (!BARE) weights.load(seat, matrix);
    }

    // For Scaling::from_initial. `largest_in(row)` gives each lane's part of the row's bound.
    template <class LargestIn>
    DEVICE void scale_tile(const Seat& seat, LargestIn largest_in) {
        for (int row = seat.warp; row < ROWS; row += WARPS) {
            const unsigned largest = larger(warp_max(largest_in(row)), bits_of(1.0f));
            const Scale scale = Scale::of(largest + (Shape::HEADROOM_BITS << 23));
            if (seat.lane == 0) {
                row_factors()[row] = scale.undo();
                scratch()[row] = bits_of(scale.apply());
            }
        }
        sync_block();
        tile_factor = float_of(scratch()[smaller(seat.row, ROWS - 1)]);
    }

    // `chores` is other work, which runs while the block would wait anyway.
    template <class Chores>
    DEVICE void run(Seat& seat, Values (&&parts)[Shape::OPERANDS], Chores chores) {
        encode(seat, parts);
        operand.publish(seat, parts);
        if constexpr (GATHERS) chores();
        results.open(seat);
        const unsigned char* inputs = operand.wait(seat);
        if constexpr (PEERS == 1) chores();
        multiply(seat, inputs);
        if constexpr (Shape::SCATTERS) chores();
        results.wait(seat);
    }

    // Within one block, a second product can borrow the barriers of another's `run`: it publishes
    // before that, and multiplies among its chores.
    DEVICE void publish(const Seat& seat, Values (&&parts)[Shape::OPERANDS]) {
        encode(seat, parts);
        operand.publish(seat, parts);
    }
    DEVICE void multiply_beside(const Seat& seat) const { multiply(seat, operand.buffer()); }

    DEVICE Values result(const Seat& seat, int part) const {
        const bool seated = seat.seated<Shape::RESULT_WIDTH>();
        const int own = seated ? seat.row * Shape::RESULT_STRIDE / 4 + seat.unit : 0;
        const float* first = reinterpret_cast<const float*>(results.buffer()) + own +
                             part * units_of(Shape::RESULT_WIDTH);
        Values sums;
#pragma unroll
        for (int source = 0; source < Shape::SOURCES; ++source) {
            Run<float, SPAN, SPAN> share;
            share.load(first + source * ROWS * Shape::RESULT_STRIDE / 4, SPAN);
#pragma unroll
            for (int i = 0; i < SPAN; ++i) sums.at[i] = source ? sums.at[i] + share[i] : share[i];
        }
        return sums;
    }

private:
    static DEVICE float* row_factors() {
        return reinterpret_cast<float*>(shared_memory() + Shape::SCALES_AT);
    }
    static DEVICE unsigned* scratch() { return reinterpret_cast<unsigned*>(row_factors() + ROWS); }

    DEVICE void multiply(const Seat& seat, const unsigned char* inputs) const {
        weights.multiply(seat, inputs, row_factors(), [&](int row, int output, const Packet& sums) {
            results.deliver(seat, weights.k_warp(seat), row, output, sums);
        });
    }

    DEVICE void encode(const Seat& seat, Values (&parts)[Shape::OPERANDS]) const {
        const int present = seat.present<Shape::OPERAND_WIDTH>();
        unsigned largest = 0;
#pragma unroll
        for (Values& part : parts) {
#pragma unroll
            for (int i = 0; i < SPAN; ++i) {
                if (i >= present) part.at[i] = 0.0f;  // padding may hold anything
                largest = larger(largest, Scale::magnitude(part.at[i]));
            }
        }
        float factor = tile_factor;
        if constexpr (Shape::SCALING == Scaling::each_step) {
            const Scale scale = Scale::of(row_max(seat, largest));
            if (seat.unit == 0 && seat.has_row()) row_factors()[seat.row] = scale.undo();
            factor = scale.apply();
        }
#pragma unroll
        for (Values& part : parts) {
#pragma unroll
            for (float& value : part.at) {
                if constexpr (Shape::SCALING != Scaling::none) value *= factor;
                value = Shape::Format::encode(value);
            }
        }
    }

    static DEVICE unsigned row_max(const Seat& seat, unsigned value) {
        if constexpr (ROW_WARPS == 0) {
#pragma unroll
            for (int lanes = 1; lanes < ROW_THREADS; lanes *= 2) {
                value = larger(value, shuffle_xor(value, lanes));
            }
            return value;
        }
        value = warp_max(value);
        if constexpr (OPERAND_WARPS > 1) {
            if (seat.lane == 0) scratch()[seat.warp] = value;
            sync_block();
            const unsigned* own_row = scratch() + smaller(seat.row, ROWS - 1) * ROW_WARPS;
#pragma unroll
            for (int i = 0; i < OPERAND_WARPS; ++i) value = larger(value, own_row[i]);
        }
        return value;
    }
};

// A lane's part of the largest magnitude in one sequence's initial state, which may be absent.
template <int WIDTH>
DEVICE unsigned largest_initial(const Seat& seat, int pointer, int sequence) {
    unsigned largest = 0;
    if (seat.pointer<float>(pointer) && sequence < seat.arguments.batch) {
        const float* state = seat.row_of<float, WIDTH>(pointer, sequence);
        for (int i = seat.lane; i < WIDTH; i += 32) {
            largest = larger(largest, Scale::magnitude(state[i]));
        }
    }
    return largest;
}
