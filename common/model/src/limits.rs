//! The stated limits. Input past one is refused with an SQLSTATE of class `54`.

pub const STATEMENT_BYTES: usize = 16 << 20;
pub const VALUE_BYTES: usize = 64 << 20;
pub const KEY_BYTES: usize = 4 << 10;
pub const NAME_BYTES: usize = 255;
pub const SETTING_BYTES: usize = 4 << 10;
pub const FIELDS: usize = 1_000;
pub const DIMENSIONS: usize = 16_000;
pub const NESTING: usize = 128;
pub const PARAMETERS: usize = 65_535;
/// How hard an approximate search may be told to look.
pub const EFFORT: usize = 1_000_000;
/// One message of a door: a value of the largest size, with room for the rest of its batch.
pub const MESSAGE_BYTES: usize = 2 * VALUE_BYTES;
