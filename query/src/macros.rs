//! Errors for invalid queries, written as `anyhow` writes them. Each macro takes MongoDB's error
//! code, and then the arguments of `format!`.

/// Makes an error of the kind `Invalid`.
macro_rules! invalid {
    ($code:expr, $($message:tt)+) => {
        $crate::error::Error::invalid($code, format!($($message)+))
    };
}

/// Returns that error from the enclosing function.
macro_rules! bail {
    ($($error:tt)+) => {
        return Err(invalid!($($error)+))
    };
}

/// Returns that error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            bail!($($error)+);
        }
    };
}
