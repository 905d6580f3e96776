"""Chooses a matmul's tile from the matrix's shape and the number of rows."""

from typing import NamedTuple

# The depth of a tile is the same for every batch: it fixes the order of each sum.
DEPTH_BYTES = 128
_WIDE = 8192  # outputs; a narrower matrix needs narrow tiles to occupy every multiprocessor


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int  # loads in flight

    @property
    def shared_bytes(self) -> int:
        return (self.rows + self.columns) * DEPTH_BYTES * self.stages


# For batches of up to this many rows: the tile for a narrow matrix, and for a wide one. Small
# batches are bound by memory bandwidth, and get many stages. Large batches are bound by arithmetic,
# and get large tiles.
_TILES = {
    16: (Tile(16, 32, 4, 8), Tile(16, 64, 4, 6)),
    32: (Tile(32, 32, 4, 8), Tile(32, 64, 4, 6)),
    128: (Tile(64, 64, 4, 5), Tile(64, 128, 4, 4)),
    512: (Tile(64, 128, 4, 4), Tile(128, 128, 8, 3)),
}
_LARGEST = (Tile(128, 256, 8, 3), Tile(128, 128, 8, 3))  # the first that fits
FIXED_TILE = Tile(64, 64, 4, 5)  # used for every batch if two tile shapes round differently

ROW_CLASSES = (*_TILES, max(_TILES) + 1)  # one number of rows for each tile


def choose_tile(rows: int, outputs: int, shared_bytes: int) -> Tile:
    for most, tiles in _TILES.items():
        if rows <= most:
            return tiles[outputs >= _WIDE]
    return next((tile for tile in _LARGEST if tile.shared_bytes <= shared_bytes), FIXED_TILE)


def choose_expert_tile(rows: int) -> Tile:
    """Choose a tile for experts, which each get few of the rows but together are a wide matrix.

    An expert gets about a tenth of the rows, or fewer.
    """
    if rows <= 128:
        return _TILES[16][1]
    return FIXED_TILE if rows <= max(_TILES) else _TILES[512][0]
