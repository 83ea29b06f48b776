// Compiled once for each instruction set, with TARGET as its name.
#include "attention.h"
#include "pack.h"
#include "prepare.h"
#include "product.h"
#include "route.h"
#include "states.h"

const Target TARGET = {
    .tile_rows = TILE_ROWS,
    .strip_outputs = STRIP,
    .packed_bytes = packed_bytes,
    .pack = pack,
    .look_up = look_up,
    .tile_bytes = tile_bytes,
    .prepare = prepare,
    .copy_row = copy_row,
    .multiply = multiply,
    .scatter = scatter,
    .route = route,
    .add_norm = add_norm,
    .remember = remember,
    .attend = attend,
    .convolve = convolve,
    .apply_delta_rule = apply_delta_rule,
};
