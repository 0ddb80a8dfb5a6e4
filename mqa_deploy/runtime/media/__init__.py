"""Reading images, videos and live sources as users have them."""
