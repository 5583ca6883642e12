//! From properties files to each component's [`Settings`]: `properties`, `layout`, then `settings`.
//! It knows no component.

mod defines;
mod diagnostic;
pub(crate) mod filter;
mod flat;
pub(crate) mod kinds;
mod layout;
mod origin;
mod properties;
mod settings;
mod stamp;
mod substitute;
mod value;

use defines::Defines;
pub(crate) use diagnostic::{Diagnostic, Place, Severity};
pub(crate) use flat::Flat;
pub use kinds::Kind;
pub(crate) use layout::{Document, Layout};
pub(crate) use origin::Origin;
pub(crate) use settings::{Declared, Usage};
pub use settings::{Key, Settings};
pub(crate) use stamp::Stamp;
pub use value::{ByteSize, Millis, Value};

/// The configuration that runs when none is given.
pub(crate) const BUILT_IN: &str = include_str!("built-in.properties");
