"""What every suite shares: workers, devices, clocks, data and reference results."""
